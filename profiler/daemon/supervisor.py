"""Keeps the embedded broker's process running."""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

from optap.daemon.health import Health
from optap.daemon.listeners import bind_tcp, bind_unix, credentials, server_context
from optap.daemon.settings import Listen
from optap.transport.address import BrokerAddress, local_socket

_CHECK_INTERVAL_S = 0.5
_EXIT_PATIENCE_S = 5


class EmbeddedBroker:
    """The daemon holds the sockets, so their addresses stay its own while the broker restarts."""

    def __init__(self, listen: Listen, stack: ExitStack) -> None:
        path, secret = (listen.socket or local_socket()).absolute(), credentials(listen)
        tls = (str(listen.certificate_file), str(listen.key_file)) if listen.certificate_file else None
        if tls:
            server_context(*tls)
        tcp = bind_tcp(listen.tcp, bool(secret), stack) if listen.tcp else None
        unix = bind_unix(path, listen.group, stack)
        self.address = BrokerAddress("unix", str(path))
        self.urls = ["local" if path == local_socket() else str(self.address)]
        if tcp:
            self.urls.append(str(BrokerAddress("mqtts" if tls else "mqtt", *tcp.getsockname()[:2])))
        self._descriptors = [each.fileno() for each in (unix, tcp) if each]
        self._orders = {
            "unix": unix.fileno(),
            "owner_only": not listen.group,
            "tcp": tcp and tcp.fileno(),
            "credentials": secret,
            "tls": tls,
        }
        self._process = self._start()
        stack.callback(self._stop)

    async def keep_running(self, health: Health, say: Callable[[str], None]) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            if (status := self._process.poll()) is not None:
                say(f"the embedded broker ended with status {status}, and is started again")
                health.broker_restarts += 1
                self._stop()
                with suppress(OSError):  # the next check tries again
                    self._process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        # -P, so that no file in the working directory shadows a module.
        command = [sys.executable, "-P", "-m", "optap.daemon.broker_process"]
        # Or glibc would come to keep a slow client's growing buffer on the heap, and every outgrown copy with it.
        env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(1 << 20), "MALLOC_TRIM_THRESHOLD_": str(4 << 20)}
        process = subprocess.Popen(command, bufsize=0, env=env, stdin=subprocess.PIPE, pass_fds=self._descriptors)
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(self._orders).encode() + b"\n")  # a pipe, since it holds a password
        return process

    def _stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self._process.wait(_EXIT_PATIENCE_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
