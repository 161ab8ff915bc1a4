"""Feeds one session's consumer from the bus, for a command that stores its own session."""

from __future__ import annotations

import asyncio

import aiomqtt

from optap.ingest.consumer import Consumer
from optap.ingest.intake import AckQueue, Intake
from optap.transport.address import BrokerAddress, Topics
from optap.transport.client import stay_connected, whole_messages


class Subscriber:
    def __init__(self, address: BrokerAddress, topics: Topics, consumer: Consumer, producer: str = "+") -> None:
        self._address, self._topic, self._consumer = address, topics.packets(producer), consumer
        self._answers = AckQueue()
        self._intake = Intake(topics, consumer, self._answers)

    async def run(self) -> None:
        """Returns after `stop`, once no write is under way."""
        async with asyncio.TaskGroup() as tasks:
            connection = tasks.create_task(
                stay_connected(self._address, self._topic, self._converse, lambda _: None, self._consumer.warn)
            )
            await self._intake.run()
            connection.cancel()

    def stop(self) -> None:
        self._intake.stop()

    async def _converse(self, client: aiomqtt.Client) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._answers.send(client))
            async for _, payload in whole_messages(client):
                # Packets wait as they are, since decoded they are some thirty times larger. While the disk is full
                # they are passed over, and the producer sends them again.
                await self._intake.wait_for_room()
                self._intake.taken(self._consumer.accept(payload, only_pings=self._consumer.is_full()))
