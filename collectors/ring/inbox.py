"""Receives the rings and messages that a session's processes send. probe/channel.h is the other end."""

from __future__ import annotations

import mmap
import os
import resource
import secrets
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from optap.util import text

_MESSAGE_BYTES = 8192
_MOST_FILES = 2
_QUEUE_LENGTH = 65535  # the kernel lowers it to its own limit
_SPARE_DESCRIPTORS = 64  # for the rest of the pipeline
_MOST_STRANGERS = 64
_MOST_WAITING_MESSAGES = 10_000
_CROWDED_RETRY_S = 0.05


class Message(NamedTuple):
    kind: str
    text: str
    pid: int = 0
    command: tuple[str, ...] = ()  # unmasked


class RingFile(NamedTuple):
    file: BinaryIO
    mapping: mmap.mmap
    command: tuple[str, ...]


class Inbox:
    """It has a thread of its own, since a process that asks for the control file waits for the answer."""

    def __init__(self, address: Path, control: int) -> None:
        self._token, self._control = address.name.encode(), control
        # Called at once for each Python process, with descriptors that are closed afterwards.
        self.on_python: Callable[[Message, list[int]], None] = lambda _announcement, _files: None
        self._rings: list[RingFile] = []
        self._messages: list[Message] = []
        self._senders: deque[int] = deque(maxlen=_MOST_WAITING_MESSAGES)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._poller = select.epoll()
        self._sockets: dict[int, socket.socket] = {}
        self._listeners = {self._listen(f"\0{address.parent.name}")}
        with suppress(OSError):  # the path may be too long for a socket
            self._listeners.add(self._listen(str(address.with_name("socket"))))
        self._alarm = os.eventfd(0)
        self._thread = threading.Thread(target=self._keep_receiving, name="optap-inbox", daemon=True)
        self._thread.start()

    def put(self, message: Message) -> None:
        with self._lock:
            self._messages.append(message)

    def take(self) -> tuple[list[RingFile], list[Message]]:
        """All that has been sent so far, as far as there are descriptors for it."""
        self._receive()
        with self._lock:
            taken, self._rings, self._messages = (self._rings, self._messages), [], []
        return taken

    def has_news(self) -> bool:
        self._receive()
        return bool(self._rings or self._messages)

    def has_heard_from(self, pid: int) -> bool:
        """Whether a probe is at work in that process."""
        self._receive()
        with self._lock:
            return pid in self._senders

    def is_backed_up(self) -> bool:
        """Whether rings wait for others to be closed."""
        with self._lock:
            return not self._closed.is_set() and not self._has_descriptors() and bool(self._poller.poll(0))

    def close(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
        os.eventfd_write(self._alarm, 1)
        self._thread.join()
        for each in (*self._sockets.values(), *(part for ring in self._rings for part in ring[:2]), self._poller):
            each.close()
        self._rings = []
        os.close(self._alarm)

    def _listen(self, name: str) -> socket.socket:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(name)
            listener.listen(_QUEUE_LENGTH)
            return self._watch(listener.dup())

    def _watch(self, each: socket.socket) -> socket.socket:
        each.setblocking(False)
        self._poller.register(each, select.EPOLLIN)
        self._sockets[each.fileno()] = each
        return each

    def _keep_receiving(self) -> None:
        wakers = select.poll()
        wakers.register(self._poller, select.POLLIN)
        wakers.register(self._alarm, select.POLLIN)
        while wakers.poll() and not self._closed.is_set():
            if not self._receive():
                self._closed.wait(_CROWDED_RETRY_S)

    def _receive(self) -> bool:
        """Returns whether it got to the end."""
        with self._lock:
            while not self._closed.is_set() and (ready := self._poller.poll(0)):
                for each in [self._sockets[descriptor] for descriptor, _ in ready]:
                    if len(self._messages) >= _MOST_WAITING_MESSAGES or not self._has_descriptors():
                        return False
                    with suppress(OSError, ValueError):  # its sender has given up, or is none of ours
                        self._accept(each) if each in self._listeners else self._read(each)
        return True

    def _has_descriptors(self) -> bool:
        """A ring that arrives when there is none would be lost. One that waits in the socket is safe."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        try:
            os.close(lowest_free := os.dup(self._control))
        except OSError:
            return False
        return lowest_free < limit - min(_SPARE_DESCRIPTORS, limit // 4)

    def _accept(self, listener: socket.socket) -> None:
        line = listener.accept()[0]
        if len(self._sockets) > _MOST_STRANGERS and _peer(line)[1] != os.geteuid():
            line.close()
        else:
            self._watch(line)

    def _read(self, line: socket.socket) -> None:
        self._poller.unregister(line)
        with self._sockets.pop(line.fileno()):
            data, files, _, _ = socket.recv_fds(line, _MESSAGE_BYTES, _MOST_FILES)
            try:
                token, kind, words, *command = data.split(b"\0")
                if secrets.compare_digest(token, self._token):
                    whole_words = tuple(map(text.from_bytes, command[:-1]))
                    message = Message(text.from_bytes(kind), text.from_bytes(words), _peer(line)[0], whole_words)
                    self._handle(message, files, line)
            finally:
                for file in files:
                    os.close(file)

    def _handle(self, message: Message, files: list[int], line: socket.socket) -> None:
        if message.kind == "python":  # which says nothing about a probe
            with suppress(IndexError, struct.error):
                self.on_python(message, files)
            return
        if message.kind != "killed":  # which the watcher says, in any shell
            self._senders.append(message.pid)
        try:
            if message.kind == "ring":
                self._rings.append(_open_ring(files[0], message.command))
            elif message.kind == "control":
                socket.send_fds(line, [b"."], [self._control])
            else:
                self._messages.append(message)
        except (OSError, ValueError, IndexError):
            self._messages.append(Message("unrecorded", "a process could not join the session", message.pid))


def _open_ring(descriptor: int, command: tuple[str, ...]) -> RingFile:
    """Opened anew, because the descriptor that was sent shares the lock which shows that the writer lives."""
    file = Path(f"/proc/self/fd/{descriptor}").open("r+b", buffering=0)  # noqa: SIM115
    return RingFile(file, mmap.mmap(file.fileno(), 0), command)


def _peer(line: socket.socket) -> tuple[int, ...]:
    """Its process, user and group."""
    return struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII")))
