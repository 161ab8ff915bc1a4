"""Fits the figures that the catalog marks as fitted, as `optap fit` does, and prints them for configs/devices.toml.

python benchmarks/simulator_fit.py --clones DIR    DIR has OWNER/NAME for each repository in simulator_traces.toml
"""

import argparse
import io
import subprocess
import tarfile
import tomllib
from pathlib import Path
from typing import NamedTuple

from common import HERE, OPTAP, scratch

import optap
from optap.collectors.simulator.replay import fitting
from optap.collectors.simulator.replay.retarget import own_device
from optap.hardware.catalog import default_figures, find_device

SAMPLES = HERE.parent.parent / "shared/samples"


class Trace(NamedTuple):
    name: str
    role: str
    path: Path
    device: str = ""  # where the file names none

    def measure(self):
        query = optap.load(self.path).query
        device = find_device(self.device) if self.device else own_device(query)
        if device is None:
            raise SystemExit(f"{self.path} names no device of the catalog: give --device")
        return fitting.Measurements(query, device), device


# The recommender's kernels are Ampere's, and the Ascend files' counters show their cores and clocks.
_SAMPLES = [
    Trace("BERT inference", "fitted", SAMPLES / "kineto/h100_bert_small.json.gz"),
    Trace("BERT inference", "fitted", SAMPLES / "kineto/mi300_bert_small.json.gz"),
    Trace("vLLM, mixture of experts", "fitted", SAMPLES / "kineto/b200_eager.json.gz"),
    Trace("Recommender training", "tuned", SAMPLES / "kineto/two_ranks", "A100"),
    Trace("CNN training", "fitted", SAMPLES / "ascend/level1", "Ascend910B2"),
    Trace("Transformer training", "fitted", SAMPLES / "ascend/ai_cpu", "Ascend910B1"),
    Trace("Long attention", "fitted", SAMPLES / "ascend/op_summary.csv", "Ascend910B1"),
]


def traces(clones, roles):
    """The samples, and with `clones` the public traces too. Each of those is imported once, into clones/sessions."""
    if not SAMPLES.exists():
        print(f"skipped, since they are absent: {SAMPLES}")
    yield from (trace for trace in _SAMPLES if trace.role in roles and trace.path.exists())
    listed = tomllib.loads((HERE / "simulator_traces.toml").read_text())["traces"] if clones else []
    for entry in (entry for entry in listed if entry["role"] in roles):
        session = clones / "sessions" / entry["blob"]
        if not session.exists():
            data = subprocess.check_output(
                ["git", "-C", clones / entry["repository"], "cat-file", "blob", entry["blob"]]
            )
            if "member" in entry:
                with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                    data = archive.extractfile(entry["member"]).read()
            with scratch() as folder:
                (folder / "trace").write_bytes(data)
                subprocess.run([*OPTAP, "import", folder / "trace", "-o", session], check=True)
        yield Trace(entry["name"], entry["role"], session)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clones", type=Path, required=True)
    families = {}
    for measured, device in (trace.measure() for trace in traces(parser.parse_args().clones, ["fitted"])):
        free = [figure for figure, source in device.sources.items() if "simulator_fit" in source]
        defaults = {figure: default_figures()[figure] for figure in free}
        families.setdefault(device.identity.family, (free, []))[1].append((measured, fitting.changed(device, defaults)))
    for family, (free, sessions) in families.items():
        figures = fitting.fit(sessions, free).figures
        print(f"[{family}]", *(f"{key} = {value}" for key, value in figures.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
