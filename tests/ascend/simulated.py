"""Builds a C program for the simulated runtime, and records it there without the bus."""

from contextlib import closing

from interpose.hooked import Recording, prepared
from optap.collectors.simulator.programs.collector import SimulatingCollector
from optap.plugins import Options
from support import compile_native, execute


def run_simulated(folder, source, *, chip="Ascend910B3", sanitize=False, libraries=()):
    """Returns the recording, with the finished process as .done."""
    with closing(SimulatingCollector(Options(simulate=chip, sanitize=sanitize))) as collector:
        environment = prepared(collector)
        if not (program := folder / source.stem).exists():
            paths = f"-I{environment['CPATH']}", f"-L{environment['LIBRARY_PATH']}"
            compile_native(program, source, *paths, *(f"-l{name}" for name in libraries), "-lascendcl", "-lruntime")
        done = execute([program], env=environment)
        recording = Recording(collector).collect(final=True)
    assert done.returncode == 0, done.stderr
    recording.done = done
    return recording
