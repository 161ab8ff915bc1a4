"""Finds out how large a message a broker lets through.

MQTT 3.1.1 has no way to ask. Mosquitto hangs up at `max_packet_size`, and says nothing at `message_size_limit`. Either
way the same packet is lost each time, while the small pings around it arrive.
"""

from __future__ import annotations

import time

from optap.transport.packets import USUAL_PACKET_BYTES

_LEAST_BYTES = 1024
_LOSSES_AT_LEAST_SIZE = 4
_PAUSE_S = 30.0


class SizeLimit:
    def __init__(self) -> None:
        self.bytes = USUAL_PACKET_BYTES
        self.lowered = False  # and a packet has got through since
        self._suspect = 0  # the sequence of the last packet to be lost
        self.is_searching = False  # then one packet at a time is enough
        self._losses_at_least = 0
        self._paused_until = float("-inf")

    @property
    def is_hopeless(self) -> bool:
        """No size worked, so nothing should be sent for a while."""
        return time.monotonic() < self._paused_until

    def note_received(self, sequence: int) -> None:
        if self.is_searching and sequence >= self._suspect:
            self.is_searching, self._losses_at_least = False, 0
            self.lowered = self.bytes < USUAL_PACKET_BYTES

    def note_lost(self, sequence: int, size: int) -> None:
        """For the first packet of a gap. One loss is no evidence: any broker drops some."""
        if sequence != self._suspect:
            self._suspect = sequence
            return
        self.is_searching = True
        if (tried := min(size, self.bytes)) > _LEAST_BYTES:
            self.bytes = max(tried // 2, _LEAST_BYTES)
            return
        self._losses_at_least += 1
        if self._losses_at_least == _LOSSES_AT_LEAST_SIZE:  # so size is not the cause, or the limit is of no use
            self.bytes, self._losses_at_least = USUAL_PACKET_BYTES, 0
            self._paused_until = time.monotonic() + _PAUSE_S
