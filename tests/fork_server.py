"""Runs optap's commands in forks of a process that has done their imports, which are most of a short command's time.

A fork has its own arguments, environment, working directory, output and exit status, and starts in optap's main().
"""

import atexit
import functools
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

_PRELOADED = [
    "amqtt.plugins.authentication",
    "optap.cli.commands.run",
    "optap.cli.filter_options",
    "optap.cli.main",
    "optap.collectors.hijack.collector",
    "optap.collectors.hijack.diagnosis",
    "optap.collectors.importers.traces",
    "optap.collectors.ring.drain",
    "optap.collectors.simulator.workloads.simulation",
    "optap.recording.recorder",
    "optap.session",
    "optap.sinks.html.report",
    "optap.sinks.report",
    "optap.sinks.terminal.outcome",
    "optap.sinks.terminal.outcome_tables",
    "pyarrow.acero",
]
_MAX_REQUEST_BYTES = 1 << 20
_ENVIRONMENT = dict(os.environ)
_ONE_AT_A_TIME = threading.Lock()


def can_run(environment):
    """Not if Python itself would have started differently."""
    changed = {name for name, _ in environment.items() ^ _ENVIRONMENT.items()}
    return not any(name.startswith(("PYTHON", "LANG", "LC_", "TZ", "LD_PRELOAD", "LD_AUDIT")) for name in changed)


def run(command, environment, cwd, timeout):
    """Like subprocess.run() with captured text."""
    (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
    request = json.dumps([command, environment, os.path.abspath(cwd)]).encode()  # noqa: PTH100
    with _ONE_AT_A_TIME, ThreadPoolExecutor() as pool:
        server, channel = _server()
        try:
            socket.send_fds(channel, [request], [their_stdout, their_stderr])
            os.close(their_stdout)
            os.close(their_stderr)
            output = [*pool.map(_read_all, [stdout, stderr], timeout=timeout)]
            return subprocess.CompletedProcess(command, int(channel.recv(16)), *output)
        except BaseException as error:
            _server.cache_clear()
            os.killpg(server.pid, signal.SIGKILL)
            error.add_note(server.communicate()[1].decode())
            raise


def _read_all(descriptor):
    with os.fdopen(descriptor, errors="surrogateescape") as pipe:
        return pipe.read()


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    # As optap sets them for itself before it imports numpy and Arrow.
    environment = {**_ENVIRONMENT, "OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    # A fork keeps sys.stdout, which has noted at its start whether it is a pipe.
    streams = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with theirs:
        server = subprocess.Popen([sys.executable, "-P", __file__], env=environment, process_group=0, **streams)
    atexit.register(lambda: (ours.close(), server.wait()))
    return server, ours


def _serve():
    """Returns only in a fork, once that is set up to run a command."""
    with socket.socket(fileno=os.dup(0)) as channel:
        while True:
            request, outputs, *_ = socket.recv_fds(channel, _MAX_REQUEST_BYTES, 2)
            if not request:
                sys.exit()
            if not (child := os.fork()):
                break
            for descriptor in outputs:
                os.close(descriptor)
            channel.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    for standard, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    sys.argv, environment, cwd = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)


if __name__ == "__main__":
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    _serve()
    sys.modules["optap.cli.main"].main()
