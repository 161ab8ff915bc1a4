"""Lines of JSON between a recording process and the process that started it."""

from __future__ import annotations

import json
import select
import socket
from contextlib import suppress
from typing import Any


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket, self._lines = end, end.makefile("rb")

    def send(self, **fields: object) -> None:
        with suppress(OSError):
            self.socket.sendall(json.dumps(fields).encode() + b"\n", socket.MSG_NOSIGNAL)

    def has_news(self, timeout_s: float) -> bool:
        return bool(select.select([self.socket], [], [], timeout_s)[0])

    def receive(self) -> dict[str, Any]:
        """Empty once the other process has gone."""
        with suppress(OSError, ValueError):
            return dict(json.loads(self._lines.readline()))
        return {}

    def close(self) -> None:
        self._lines.close()
        self.socket.close()
