"""An `optap run` that a test talks to while it runs."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import optap
from support import OPTAP, TIMEOUT_S, environment, wait_until


class Running(subprocess.Popen):
    def expect(self, line):
        assert self.stdout.readline() == f"{line}\n"

    def proceed(self):
        self.stdin.write("\n")
        self.stdin.flush()

    def finish(self):
        """Returns stdout and stderr, once optap and the program have both closed them."""
        return self.communicate(timeout=TIMEOUT_S)


@contextmanager
def running(*arguments, env=None, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*OPTAP, "run", *map(str, arguments)]
    with Running(command, env=environment(env), text=True, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_ops(session, count):
    wait_until((session / "session.json").exists, "the session")
    wait_until(lambda: len(optap.load(session).ops) >= count, f"{count} stored ops")
