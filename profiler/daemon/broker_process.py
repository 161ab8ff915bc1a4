"""The embedded broker as a process of its own, so that it shares neither a GIL nor a stall with the daemon.

It gets its sockets ready bound and one line of JSON on stdin, and ends when that pipe closes, however the daemon died.
"""

from __future__ import annotations

import asyncio
import json
import logging
import os
import signal
import socket
import sys

from optap.daemon.listeners import server_context
from optap.transport.broker import ListeningSocket, serve

_LAST_MESSAGES_S = 0.2


async def _main() -> None:
    orders = json.loads(sys.stdin.readline())
    listeners = [ListeningSocket(socket.socket(fileno=orders["unix"]), owner_only=orders["owner_only"])]
    if orders["tcp"] is not None:
        tls = server_context(*orders["tls"]) if orders["tls"] else None
        credentials = orders["credentials"] and tuple(orders["credentials"])
        listeners.append(ListeningSocket(socket.socket(fileno=orders["tcp"]), credentials=credentials, tls=tls))
    async with serve(listeners):
        await asyncio.to_thread(sys.stdin.read)
        await asyncio.sleep(_LAST_MESSAGES_S)  # the daemon's final acknowledgements
        os._exit(0)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # sent to the whole group, and the daemon needs us
        signal.signal(number, signal.SIG_IGN)
    logging.getLogger("asyncio").disabled = True
    asyncio.run(_main())
