"""Runs the benchmarks, or those named, and prints each figure beside its target."""

import argparse
import importlib
import os
import platform
import sys
import time
import traceback
from pathlib import Path

# Whatever defines measure(rounds) is a benchmark.
BENCHMARKS = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if "\ndef measure(" in path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    print(f"{len(os.sched_getaffinity(0))} cores of {platform.machine()}, Python {platform.python_version()}")
    began = time.monotonic()
    failed = [name for name in arguments.names or BENCHMARKS if not report(name, arguments.rounds)]
    print(f"\nThis took {(time.monotonic() - began) / 60:.0f} minutes.")
    if failed:
        sys.exit(f"These did not run to their end: {', '.join(failed)}")


def report(name, rounds):
    """Returns whether it ran to its end. One that fails does not cost the others' figures."""
    print(f"\n{name}", flush=True)
    try:
        for figure in importlib.import_module(name).measure(rounds):
            print(f"  {figure}", flush=True)
    except (Exception, SystemExit):
        traceback.print_exc()
        return False
    return True


if __name__ == "__main__":
    main()
