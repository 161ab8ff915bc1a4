"""Binds the embedded broker's sockets, as privately as the settings allow."""

from __future__ import annotations

import fcntl
import grp
import ipaddress
import os
import socket
import ssl
from contextlib import ExitStack
from pathlib import Path

from optap.daemon.settings import Listen, split_host_port
from optap.errors import OptapError, describe
from optap.transport.address import find_password

_BACKLOG = 1024


def bind_unix(path: Path, group: str | None, stack: ExitStack) -> socket.socket:
    try:
        group_id = grp.getgrnam(group).gr_gid if group else -1
    except (KeyError, ValueError):
        raise OptapError(f"listen.group names {group}, and this host has no such group") from None
    try:
        if not path.parent.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            os.chown(path.parent, -1, group_id)
            path.parent.chmod(0o750 if group else 0o700)
        # The socket's file outlives a killed daemon, and this lock does not.
        lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if path.is_socket():
            path.unlink()
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(bytes(path))
        stack.callback(path.unlink, missing_ok=True)
        os.chown(path, -1, group_id)
        path.chmod(0o660 if group else 0o600)
        listener.listen(_BACKLOG)  # nobody could connect before this
    except BlockingIOError:
        raise OptapError(f"another daemon is listening on {path}") from None
    except OSError as error:
        raise OptapError(f"cannot listen on {path}: {describe(error)}") from None
    return listener


def bind_tcp(address: str, has_credentials: bool, stack: ExitStack) -> socket.socket:
    host, port = split_host_port(address)
    try:
        family, _, _, _, resolved = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not has_credentials and not ipaddress.ip_address(resolved[0]).is_loopback:
            raise OptapError(
                f"other hosts could reach {address}, so it needs credentials: "
                "set listen.username, and listen.password_file or OPTAP_BROKER_PASSWORD"
            )
        return stack.enter_context(socket.create_server(resolved, family=family, backlog=_BACKLOG))
    except (OSError, UnicodeError) as error:
        raise OptapError(f"cannot listen on {address}: {describe(error)}") from None


def credentials(listen: Listen) -> tuple[str, str] | None:
    if not listen.username:
        return None
    if not (password := find_password(listen.password_file)):
        raise OptapError("listen.username needs a password: set listen.password_file or OPTAP_BROKER_PASSWORD")
    return listen.username, password


def server_context(certificate: str, key: str) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask the terminal for one
    except OSError as error:
        cause = "they are not a PEM certificate and its unencrypted key" if isinstance(error, ssl.SSLError) else None
        raise OptapError(f"cannot use {certificate} and {key} for TLS: {cause or describe(error)}") from None
    return context
