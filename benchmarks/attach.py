"""`optap attach`: fifty in a row to a training loop and to a threaded server, and then optap killed at many moments."""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

from common import HERE, Figure, scratch

_LEAVES_WITHIN_S = 30
# Each optap is a fork of a process that has its libraries loaded, or loading them would take most of the time.
_FORKS = multiprocessing.get_context("forkserver")
_LOADED = [
    "pandas",
    "pyarrow.acero",
    "optap.recording.pipeline",
    "optap.sinks.terminal.outcome_tables",
    "optap.cli.main",
]


def run_optap(words, errors):
    from optap.cli.main import main

    os.dup2(os.open(errors, os.O_WRONLY), 2)
    sys.argv = ["optap", *words]
    main()


class Program:
    def __init__(self, kind, folder, python=sys.executable):
        self.kind, self._folder, self._attaches = kind, folder, 0
        self._errors = folder / f"{kind}.stderr"
        with self._errors.open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors, "text": True}
            self.process = subprocess.Popen([python, HERE / "attach_workload.py", kind], **pipes)
        self.pause_s = 0.0
        self._before = self._ask()["state"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def attach(self, seconds):
        self._attaches += 1
        session = self._folder / f"{self.kind}-{self._attaches}"
        self._said = session.with_suffix(".stderr")
        self._said.touch()
        words = ["attach", str(self.process.pid), "--seconds", str(seconds), "-o", str(session)]
        optap = _FORKS.Process(target=run_optap, args=(words, self._said))
        optap.start()
        return optap

    def record(self, seconds=0.2):
        """Returns whether optap got in and stored what the program does."""
        optap = self.attach(seconds)
        optap.join()
        said, wanted = self._said.read_text(), " ops" if self.kind == "train" else " stack record"
        is_whole = optap.exitcode == 0 and "optap: recording " in said and wanted in said and "dropped" not in said
        if not is_whole:
            print(said, file=sys.stderr)
        return is_whole

    def kill_optap(self, delay_s, *, once_in):
        """The delay counts from optap's start, or from when it says that it is in."""
        optap = self.attach(0.2)
        while once_in and optap.is_alive() and "optap: recording " not in self._said.read_text():
            time.sleep(0.005)
        time.sleep(delay_s)
        optap.kill()
        optap.join()

    def is_as_it_was(self):
        deadline = time.monotonic() + _LEAVES_WITHIN_S
        while time.monotonic() < deadline:
            answer = self._ask()
            self.pause_s = max(self.pause_s, answer["pause_s"])
            if answer["state"] == self._before:
                return not self._errors.read_text()
        print(f"{self._before} became {answer['state']}", file=sys.stderr)
        return False

    def _ask(self):
        print(file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, f"the program has ended: {self._errors.read_text()}"
        return json.loads(line)


def trial(kind, attaches, kills):
    moments = random.Random(0)
    with scratch() as folder, Program(kind, folder) as program:
        whole = sum(program.record() and program.is_as_it_was() for _ in range(attaches))
        pause_s, program.pause_s, unharmed = program.pause_s, 0.0, 0
        for number in range(kills):
            program.kill_optap(moments.uniform(0, 0.5), once_in=number % 3 == 2)
            unharmed += program.is_as_it_was()
        return [
            Figure(f"{kind}: attaches that recorded and left no change", whole, f"of {attaches}", at_least=attaches),
            Figure(f"{kind}: longest step or request meanwhile", pause_s, "s", at_most=0.3),
            Figure(f"{kind}: kills of optap that left no change", unharmed, f"of {kills}", at_least=kills),
            Figure(f"{kind}: longest step or request meanwhile", program.pause_s, "s", at_most=0.3),
            Figure(f"{kind}: recorded again after them", program.record(), "of 1", at_least=1),
        ]


def measure(_rounds, attaches=50, kills=40, kinds=("train", "serve")):
    _FORKS.set_forkserver_preload(_LOADED)
    with ThreadPoolExecutor(min(2, len(os.sched_getaffinity(0)))) as pool:  # side by side, to fit in four minutes
        for done in as_completed([pool.submit(trial, kind, attaches, kills) for kind in kinds]):
            yield from done.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attaches", type=int, default=50)
    parser.add_argument("--kills", type=int, default=40)
    parser.add_argument("kinds", nargs="*", default=["train", "serve"])
    for figure in measure(1, **vars(parser.parse_args())):
        print(figure, flush=True)
