"""Where a broker is, and which topics a session uses on it."""

from __future__ import annotations

import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from optap.errors import OptapError, describe

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
SYSTEM_SOCKET = Path("/run/optap/broker.sock")  # where the systemd unit's daemon listens


@dataclass(frozen=True)
class BrokerAddress:
    scheme: str
    host: str  # the socket's path for unix
    port: int = 0
    username: str | None = None
    password_file: Path | None = None  # these two come before the environment
    ca_file: Path | None = None

    @classmethod
    def parse(cls, url: str) -> BrokerAddress:
        if url == "local":
            own = local_socket()
            uses_system = not os.path.lexists(own) and os.path.lexists(SYSTEM_SOCKET.parent)
            return cls("unix", str(SYSTEM_SOCKET if uses_system else own))
        try:
            parts = urlsplit(url)
            port = parts.port
        except ValueError:
            raise OptapError("the broker URL has a malformed host or port") from None
        if parts.password is not None:
            raise OptapError("a password in the broker URL would show in process lists: set OPTAP_BROKER_PASSWORD")
        if parts.scheme == "unix" and parts.path and not parts.netloc:
            return cls("unix", unquote(parts.path))
        has_more = parts.path not in ("", "/") or parts.query or parts.fragment
        if parts.scheme in _DEFAULT_PORTS and parts.hostname and port != 0 and not has_more:
            username = unquote(parts.username) if parts.username else None
            return cls(parts.scheme, parts.hostname, port or _DEFAULT_PORTS[parts.scheme], username)
        shown = "that URL" if set(url) & set("@?#") else repr(url)  # a mistyped one may hold a password
        raise OptapError(f"{shown} is not a broker: use mqtt://HOST[:PORT], mqtts://HOST[:PORT], unix:///PATH or local")

    def password(self) -> str | None:
        """Read for each connection, so that a changed file needs no restart."""
        return find_password(self.password_file) if self.username else None

    def tls(self) -> ssl.SSLContext | None:
        if self.scheme != "mqtts":
            return None
        authorities = self.ca_file or os.environ.get("OPTAP_BROKER_CA") or None
        try:
            return ssl.create_default_context(cafile=authorities)
        except OSError as error:
            cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else describe(error)
            raise OptapError(f"cannot use {authorities} to verify the broker: {cause}") from None

    def checked(self) -> BrokerAddress:
        """Fails now for a password or certificate file that no later attempt could use."""
        self.password()
        self.tls()
        return self

    def __str__(self) -> str:
        host = f"[{self.host}]" if self.port and ":" in self.host else self.host
        return f"{self.scheme}://{host}" + (f":{self.port}" if self.port else "")


def find_password(file: Path | None) -> str | None:
    path = file or os.environ.get("OPTAP_BROKER_PASSWORD_FILE")
    return read_password(Path(path)) if path else os.environ.get("OPTAP_BROKER_PASSWORD")


def read_password(path: Path) -> str:
    try:
        password = path.read_text("utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        cause = describe(error) if isinstance(error, OSError) else "it is not UTF-8 text"
        raise OptapError(f"cannot read the password in {path}: {cause}") from None
    if not password:
        raise OptapError(f"{path} holds no password")
    return password


def local_socket() -> Path:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return (Path(runtime) if runtime else Path.home() / ".local/state") / "optap/broker.sock"


@dataclass(frozen=True)
class Topics:
    """`owner` says who is to store the session, so that a daemon leaves a self-stored one alone."""

    owner: Literal["daemon", "self", "+"]  # "+" is MQTT's wildcard, as it is for a session or producer
    session: str

    def packets(self, producer: str) -> str:
        return f"optap/1/packets/{self.owner}/{self.session}/{producer}"

    def hello(self, producer: str) -> str:
        """Where a producer that gets no answer repeats its pings, for daemons that hear only their own sessions."""
        return f"optap/1/hello/{self.owner}/{self.session}/{producer}"

    def acks(self, producer: str) -> str:
        return f"optap/1/acks/{self.owner}/{self.session}/{producer}"
