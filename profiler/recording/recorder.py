"""The process that records for `optap run`, whose own process only stands in for the program.

Apart, no signal meant for the program can hit a thread of the pipeline, and recording can outlast `optap run`.
They exchange lines of JSON. The recorder sends the program's environment. It is told that the program has started,
then its exit status, and then perhaps to hurry. It answers only if it goes on in the background.
"""

from __future__ import annotations

import gc
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, NoReturn

from optap import plugins
from optap.errors import OptapError
from optap.recording.background import BackgroundRecording, prepare_session
from optap.recording.channel import Channel
from optap.recording.launch import inherited_environment, let_go_of_inherited_files
from optap.recording.plan import Outcome, Plan, describe_failure
from optap.recording.survivors import FollowsProcesses, Survivors
from optap.store.manifest import MANIFEST

_Kinds = Sequence[type[plugins.Collector]]

_KILLED_UNDER_A_SHELL = range(129, 160)  # 128 plus the signal
_POLL_S = 0.05
_STORING_WAIT_S = 30


class Display(NamedTuple):
    """How the recorder tells the user."""

    say: Callable[[str], None]
    preload: Callable[[], object]  # imports what `show` needs, while the program still runs
    show: Callable[[Outcome], None]


class Recorder:
    def __init__(self, plan: Plan, kinds: _Kinds, options: plugins.Options, display: Display) -> None:
        self._say = display.say
        ours, theirs = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            ours.close()
            _run(Channel(theirs), plan, kinds, options, display)
        theirs.close()
        self._channel = Channel(ours)
        reply = self._channel.receive()
        if "environment" not in reply:
            self.cancel()
            raise OptapError(reply.get("error", "the recording process did not start"))
        self.environment: dict[str, str] = reply["environment"]

    def cancel(self) -> None:
        self._channel.socket.shutdown(socket.SHUT_WR)
        with suppress(ChildProcessError):
            os.waitpid(self._pid, 0)

    def begin(self) -> None:
        self._channel.send(started=True)

    def wake(self) -> None:
        """After a stop of the whole process group, SIGCONT may come for optap alone."""
        os.kill(self._pid, signal.SIGCONT)

    def finish(self, status: int, is_impatient: Callable[[], bool]) -> None:
        self._channel.send(status=status)
        self.wake()
        while not self._channel.has_news(_POLL_S):
            if is_impatient():
                self._channel.send(hurry=True)
        if not self._channel.receive() and (ending := os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])) < 0:
            self._say(f"recording stopped: its process was killed by signal {-ending} ({signal.strsignal(-ending)})")


def _run(channel: Channel, plan: Plan, kinds: _Kinds, options: plugins.Options, display: Display) -> NoReturn:
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # before any thread starts
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        let_go_of_inherited_files()
        _record(channel, plan, kinds, options, display)
    except OptapError as error:
        display.say(str(error))
    except BaseException as error:
        display.say(describe_failure(error))
    finally:
        os._exit(0)  # all is on disk; unloading pandas only takes time


def _record(channel: Channel, plan: Plan, kinds: _Kinds, options: plugins.Options, display: Display) -> None:
    with ExitStack() as stack:
        try:
            environment = inherited_environment()
            collectors = prepare_session(stack, plan, kinds, options, environment)
        except OptapError as error:
            return channel.send(error=str(error))
        channel.send(environment=environment)
        if not channel.receive():
            if plan.directory:
                (plan.directory / MANIFEST).unlink()  # so that the corrected command can use the folder
            return None
        recording = BackgroundRecording(plan, collectors, display.say)
        recording.preload(display.preload)
        status = channel.receive().get("status")
        threading.Thread(target=_hurry_when_told, args=(channel, recording), daemon=True).start()
        was_killed = status is None or status < 0 or status in _KILLED_UNDER_A_SHELL
        is_whole = not was_killed and _outlast_survivors(channel, plan, collectors, recording)
        outcome = recording.finish(status, interrupted=not is_whole)
    if outcome and status is not None:
        gc.disable()  # what is left to do is bounded, and the user is waiting
        display.show(outcome)
    return None


def _hurry_when_told(channel: Channel, recording: BackgroundRecording) -> None:
    if channel.receive():
        recording.ending.hurry()


def _outlast_survivors(
    channel: Channel, plan: Plan, collectors: list[plugins.Collector], recording: BackgroundRecording
) -> bool:
    """Returns whether none was cut short."""
    follower = next(collector for collector in collectors if isinstance(collector, FollowsProcesses))
    survivors, ended = Survivors(follower.survivors), True
    if not recording.failure and survivors.outlast_grace(lambda: recording.ending.hurried):
        follower.warn(announcement := survivors.announcement())
        _wait_until_known(announcement, plan, recording)
        channel.send(detached=True)
        ended = survivors.follow()
    if warning := survivors.warning():
        follower.warn(warning)
    return ended


def _wait_until_known(warning: str, plan: Plan, recording: BackgroundRecording) -> None:
    """So that the next command finds the program's records in the session, and why it is still open."""
    from optap.store.snapshot import Snapshot

    deadline = time.monotonic() + _STORING_WAIT_S
    while time.monotonic() < deadline and not recording.ending.hurried and not recording.failure:
        try:
            if warning in (Snapshot(plan.directory).info.all_warnings if plan.directory else recording.said):
                return
        except OptapError:  # the program has removed the folder
            return
        time.sleep(_POLL_S)
