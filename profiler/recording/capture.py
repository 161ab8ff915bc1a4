"""Asks paused jobs to record: the other end of control.py."""

from __future__ import annotations

import asyncio
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiomqtt
import msgspec

from optap.errors import OptapError, describe
from optap.recording.pausing import EVERY_SESSION, Answer, Request, answer_topic, control_topic, decode
from optap.store.home import SOCKET_FILE
from optap.store.manifest import read_manifest
from optap.transport.address import BrokerAddress
from optap.transport.client import publish, stay_connected
from optap.transport.status import has_device_work_until

_REPEAT_S = 0.25
_QUIET_S = 0.6  # with no new answer, after which no more are expected
_POLL_S = 0.05
_MAX_JOBS = 100_000
_MAX_SOCKET_PATH = 107


class CaptureResult(NamedTuple):
    answers: list[Answer]
    until_ns: int  # when the last window to open closes


def ask(address: BrokerAddress, session: str | None, seconds: float, timeout_s: float) -> CaptureResult:
    """Raises OptapError unless some job answers."""
    return asyncio.run(_Asking(address, session, seconds).run(timeout_s))


def find_job(directory: Path, timeout_s: float) -> tuple[str, BrokerAddress | None]:
    """The session that is being recorded into a folder, and its private broker if it has one."""
    deadline = time.monotonic() + timeout_s
    while True:
        info = read_manifest(directory).session
        statuses = [producer.status for producer in info.producers.values()]
        if info.has_ended:
            raise OptapError(f"the job of {directory} has ended")
        if statuses and not any(status.switched_ns for status in statuses):
            raise OptapError(f"the job of {directory} is recording already: it was not started with --paused or --duty")
        # A job leaves the file before its first status.
        if (address := _read_signpost(directory / SOCKET_FILE)) or statuses:
            return info.name, address
        if time.monotonic() > deadline:
            raise OptapError(f"no job has begun to write to {directory}")
        time.sleep(_POLL_S)


def wait_until_stored(directory: Path, until_ns: int, timeout_s: float) -> bool:
    """Or until the job has ended."""
    while not (info := read_manifest(directory).session).has_ended:
        if info.producers and all(has_device_work_until(each.status, until_ns) for each in info.producers.values()):
            break
        if time.time_ns() > until_ns + timeout_s * 1e9:
            return False
        time.sleep(2 * _POLL_S)
    return True


def _read_signpost(path: Path) -> BrokerAddress | None:
    try:
        with path.open("rb") as file:
            socket = file.read(_MAX_SOCKET_PATH + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise OptapError(f"cannot read {path}: {describe(error)}") from None
    if not socket.startswith(b"/") or b"\0" in socket or len(socket) > _MAX_SOCKET_PATH:
        raise OptapError(f"{path} is damaged: it should hold the path of a socket")
    if not os.path.exists(socket):  # noqa: PTH110
        raise OptapError(f"the job of {path.parent} was killed, or is another user's, or runs on another host")
    return BrokerAddress("unix", os.fsdecode(socket))


class _Asking:
    def __init__(self, address: BrokerAddress, session: str | None, seconds: float) -> None:
        self._address, self._session, self._seconds = address, session, seconds
        self._name = secrets.token_hex(8)
        self._answers: dict[str, Answer] = {}
        self._answered = asyncio.Event()
        self._last_answer_ns = 0
        self._trouble: str | None = "timed out"

    async def run(self, timeout_s: float) -> CaptureResult:
        async with asyncio.TaskGroup() as tasks:
            topic = answer_topic(self._name)
            connection = tasks.create_task(stay_connected(self._address, topic, self._converse, self._on_lost))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._answered.wait(), timeout_s)
                while len(self._answers) < _MAX_JOBS:
                    self._answered.clear()
                    await asyncio.wait_for(self._answered.wait(), _QUIET_S)
            connection.cancel()
        if self._answers:
            answers = sorted(self._answers.values(), key=lambda answer: (answer.session, answer.host))
            return CaptureResult(answers, self._last_answer_ns + int(self._seconds * 1e9))
        if self._trouble:
            raise OptapError(f"no connection to the broker at {self._address} ({self._trouble})")
        job = f"job of session {self._session}" if self._session else "job"
        raise OptapError(f"no {job} answered at {self._address}: only those started with --paused or --duty listen")

    def _on_lost(self, cause: str) -> None:
        self._trouble = cause

    async def _converse(self, client: aiomqtt.Client) -> None:
        self._trouble = None
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._repeat(client))
            async for message in client.messages:
                if (answer := decode(message, Answer)) and answer.job not in self._answers:
                    self._answers[answer.job] = answer
                    self._last_answer_ns = time.time_ns()
                    self._answered.set()

    async def _repeat(self, client: aiomqtt.Client) -> None:
        while True:
            request = Request(request=self._name, seconds=self._seconds, sent_ns=time.time_ns())
            await publish(client, control_topic(self._session or EVERY_SESSION), msgspec.msgpack.encode(request))
            await asyncio.sleep(_REPEAT_S)
