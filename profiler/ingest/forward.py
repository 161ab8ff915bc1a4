"""Sends a spool on to a daemon, which takes only the packets that it lacks."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from pathlib import Path

from optap.errors import OptapError
from optap.ingest.reruns import JobRun
from optap.ingest.survey import decode_if_sound, survey, whole_packets
from optap.transport.address import BrokerAddress, Topics
from optap.transport.backlog import PacketBacklog
from optap.transport.packets import Outgoing, encode_packet
from optap.transport.publisher import Publisher
from optap.transport.status import Status
from optap.util.text import valid

_PATIENCE_S = 30.0
_CHECK_INTERVAL_S = 0.1


async def forward(spool: Path, address: BrokerAddress, warn: Callable[[str], None]) -> str:
    """Returns the session's folder, once the daemon has stored it all."""
    contents = survey(spool, warn)
    session, status = contents.first.session, contents.status
    run = JobRun.of(status)
    publisher = Publisher(
        address,
        Topics("daemon", session),
        contents.first.producer,
        PacketBacklog(stored=contents.unbroken_from - 1),
        started_ns=status.started_ns,
        ended_ns=run.until_ns,
        slot=run.slot,
        measure_clock=status.host == valid(socket.gethostname()),
    )

    async def wait_for(condition: Callable[[], bool]) -> None:
        while not await publisher.wait_until(condition, _CHECK_INTERVAL_S):
            if publisher.silent_s > _PATIENCE_S:
                raise OptapError(f"{spool} is not stored: {publisher.trouble or f'no daemon answers on {address}'}")

    connection = asyncio.create_task(publisher.run())
    try:
        for packet in whole_packets(spool, lambda _warning: None):
            if publisher.backlog.last + 1 == packet.sequence <= contents.last:
                await wait_for(lambda: publisher.has_room)
                publisher.publish(_masked(packet))
        publisher.flush()
        await wait_for(lambda: publisher.idle)
    finally:
        connection.cancel()
        await asyncio.wait([connection])
    if publisher.remark:
        warn(publisher.remark)
    return publisher.last_ack.folder


def _masked(packet: Outgoing) -> Outgoing:
    """An older spool has the whole command in each status. Decoding masks it."""
    decoded = None if packet.rows else decode_if_sound(packet)
    if decoded and isinstance(status := decoded.content, Status) and status.command:
        return packet._replace(payload=encode_packet(decoded.session, decoded.producer, packet.sequence, status))
    return packet
