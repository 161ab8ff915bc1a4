"""Builds the stand-ins, and runs many small programs in one session, each as its own rank."""

import shlex
from pathlib import Path
from types import SimpleNamespace

from support import ROOT, compile_native, profile

HERE = Path(__file__).parent
HEADERS = ROOT / "collectors/simulator/ascend/include"
FRAMES = ("devices", "ops", "runtime_calls", "kernels", "transfers", "memory", "ranges")


def library(path, source, *flags):
    path.parent.mkdir(exist_ok=True)
    return compile_native(path, HERE / source, "-shared", "-fPIC", f"-I{HEADERS}", f"-Wl,-soname,{path.name}", *flags)


def stand_in_cann(folder):
    """The runtime and its operators, in `folder`."""
    profapi = library(folder / "libprofapi.so", "stand_in_profapi.c")
    runtime = library(folder / "libruntime.so", "stand_in_runtime.c", profapi)
    hcomm = library(folder / "libhcomm.so", "stand_in_hccl.c", runtime, "-DHCOMM")
    library(folder / "libhccl.so", "stand_in_hccl.c", hcomm, runtime)
    library(folder / "libopapi.so", "stand_in_operators.c", runtime)
    return folder


def run_together(folder, commands, *, before="true", **options):
    """`commands` maps names to shell lines. Gives the session, and by name each one's frames and output."""
    lines = [before]
    for rank, (name, command) in enumerate(commands.items()):
        lines.append(f"(export RANK={rank}; {command} > {shlex.quote(name)}.out || echo {shlex.quote(name)} failed) &")
    done = profile(folder, ["sh", "-ec", "\n".join([*lines, "wait"])], cwd=folder, **options)
    assert not done.stdout, done.stderr
    runs = {"session": done.session, "stderr": done.stderr}
    for rank, name in enumerate(commands):
        frames = {frame: getattr(done.session, frame).query(f"rank_id == {rank}") for frame in FRAMES}
        frames["devices"] = frames["devices"].query("runtime == 'ascend'")
        frames["kernels"] = frames["kernels"].sort_values("start_ns")
        runs[name] = SimpleNamespace(output=(folder / f"{name}.out").read_text(), **frames)
    return runs


def ordinals(run, rows):
    return list(rows.device.map(run.devices.set_index("device").ordinal))


def rows(frame, *columns):
    return list(frame[list(columns)].itertuples(index=False, name=None))
