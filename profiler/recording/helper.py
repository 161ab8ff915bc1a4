"""The process that records for optap.profile().

On a socket of their own, the program sends one line of JSON, the request, and gets one back, the
variables that make a process record. Recording then lasts until another line arrives or the program dies.
"""

from __future__ import annotations

import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

from optap import plugins
from optap.errors import OptapError
from optap.plugins import discovery
from optap.recording.background import BackgroundRecording, prepare_session
from optap.recording.channel import Channel
from optap.recording.plan import Plan

_PARENT_CHECK_S = 0.2


def main(channel: Channel) -> None:
    program = os.getppid()
    if not (request := channel.receive()):
        return
    plan, options = Plan(request["command"], Path(request["directory"])), plugins.Options(**request["options"])
    with ExitStack() as stack:
        environment = dict(os.environ)
        try:
            collectors = prepare_session(stack, plan, discovery.collectors(), options, environment)
        except OptapError as error:
            channel.send(error=str(error))
            return
        changes = {name: value for name, value in environment.items() if os.environ.get(name) != value}
        recording = BackgroundRecording(plan, collectors, lambda _warning: None)  # the session keeps them
        recording.ending.ready.wait()
        channel.send(error=recording.failure, environment=changes)
        recording.finish(interrupted=not _wait_for_end(channel, program))


def _wait_for_end(channel: Channel, program: int) -> bool:
    # A forked worker can hold the socket open after the program has died.
    while not channel.has_news(_PARENT_CHECK_S):
        if os.getppid() != program:
            return False
    return bool(channel.receive())


if __name__ == "__main__":
    main(Channel(socket.socket(fileno=int(sys.argv[1]))))
    os._exit(0)
