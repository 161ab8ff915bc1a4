"""The control topic, which switches recording on and off in paused jobs. All that arrives on it is untrusted."""

from __future__ import annotations

import asyncio
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import aiomqtt
import msgspec

from optap.errors import OptapError, describe
from optap.plugins import Pausable, Source
from optap.recording.plan import Plan
from optap.store.home import SOCKET_FILE
from optap.transport.address import BrokerAddress
from optap.transport.client import publish, stay_connected
from optap.transport.status import Count, Name
from optap.util import text

MAX_SECONDS = 3600
MAX_MESSAGE_BYTES = 1024
FRESH_S = 60
EVERY_SESSION = "_all"  # no session's name starts so

_REMEMBERED_REQUESTS = 1024
_SHORT_TEXT = 100

Message = TypeVar("Message")


class Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1] = 1
    request: Name
    seconds: Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]  # zero ends a capture
    sent_ns: Count


class Answer(msgspec.Struct, kw_only=True):
    session: Name
    job: Name  # a session has a job on each of its hosts
    host: str
    command: str
    refusal: str | None = None


def check_request(session: str | None, seconds: float) -> None:
    if not 0 <= seconds <= MAX_SECONDS:
        raise OptapError(f"a capture lasts from 0 to {MAX_SECONDS:,} seconds, not {seconds:g}")
    try:
        msgspec.convert(session, Name | None)
    except msgspec.ValidationError:
        raise OptapError(f"{session!r} is not the name of a session") from None


def control_topic(session: str) -> str:
    return f"optap/1/control/{session}"


def answer_topic(request: str) -> str:
    return f"optap/1/answers/{request}"


def decode(message: aiomqtt.Message, shape: type[Message]) -> Message | None:
    """A retained message was meant for whoever was listening then."""
    if message.retain or len(message.payload) > MAX_MESSAGE_BYTES:
        return None
    try:
        return msgspec.msgpack.decode(message.payload, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class PausedJob:
    def __init__(self, plan: Plan, switches: Sequence[Callable[[float], None]]) -> None:
        self._switches = switches
        self._topics = {control_topic(plan.session), control_topic(EVERY_SESSION)}
        self._obeyed: deque[str] = deque(maxlen=_REMEMBERED_REQUESTS)
        host, command = text.valid(socket.gethostname())[:_SHORT_TEXT], " ".join(plan.shown_command)[:_SHORT_TEXT]
        self._answer = Answer(session=plan.session, job=secrets.token_hex(8), host=host, command=command)

    async def converse(self, client: aiomqtt.Client) -> None:
        async for message in client.messages:
            if message.topic.value in self._topics and (request := decode(message, Request)):
                await publish(client, answer_topic(request.request), msgspec.msgpack.encode(self._obey(request)))

    def _obey(self, request: Request) -> Answer:
        """A request is sent several times, in case one is lost, and acts once."""
        if request.request in self._obeyed:
            return self._answer
        if (age_s := abs(time.time_ns() - request.sent_ns) // 10**9) > FRESH_S:
            refusal = f"the request is dated {age_s:,} s from this host's time: it is stale, or a clock is wrong"
            return msgspec.structs.replace(self._answer, refusal=refusal)
        self._obeyed.append(request.request)
        for record_for in self._switches:
            record_for(request.seconds)
        return self._answer


@asynccontextmanager
async def obeying(
    plan: Plan, address: BrokerAddress, sources: Sequence[Source], warn: Callable[[str], None]
) -> AsyncIterator[None]:
    """Listens during the block, if any source can pause."""
    switches = [source.record_for for source in sources if isinstance(source, Pausable) and source.can_pause]
    if not switches:
        yield
        return
    signpost = plan.directory / SOCKET_FILE if plan.directory and not plan.broker else None
    if signpost:
        _write_signpost(signpost, address, warn)
    # The publisher has the same broker, and says when it is away.
    listening = asyncio.create_task(
        stay_connected(
            address,
            control_topic("+"),
            PausedJob(plan, switches).converse,
            on_lost=lambda _cause: None,
            on_refused=lambda cause: warn(f"`optap capture` cannot reach this job, since {cause}"),
        )
    )
    try:
        yield
    finally:
        listening.cancel()
        await asyncio.wait([listening])
        if signpost:
            with suppress(OSError):
                signpost.unlink()


def _write_signpost(path: Path, address: BrokerAddress, warn: Callable[[str], None]) -> None:
    draft = path.with_name(f".{path.name}")
    try:
        draft.write_bytes(os.fsencode(address.host))
        draft.replace(path)
    except OSError as error:
        warn(f"{path} cannot be written ({describe(error)}), so capture with: optap capture --broker {address}")
