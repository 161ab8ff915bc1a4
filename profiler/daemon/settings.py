"""The daemon's settings, and reading them from TOML. configs/deploy/daemon.toml explains each."""

from __future__ import annotations

import difflib
import os
import re
import tomllib
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from optap.errors import OptapError, describe
from optap.transport.address import BrokerAddress

Positive = Annotated[float, Meta(gt=0, le=1e9)]


class _SettingsTable(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Store(_SettingsTable):
    path: Path | None = None
    max_age_days: Positive | None = None
    max_size_gib: Positive | None = None
    abandoned_after_seconds: Positive = 3600
    max_open_sessions: Annotated[int, Meta(ge=1, le=65536)] = 256


class Broker(_SettingsTable):
    """An external one."""

    url: str | None = None
    password_file: Path | None = None
    ca_file: Path | None = None


class Listen(_SettingsTable):
    """The embedded broker."""

    socket: Path | None = None
    group: str | None = None
    tcp: str | None = None
    username: Annotated[str, Meta(min_length=1)] | None = None
    password_file: Path | None = None
    certificate_file: Path | None = None
    key_file: Path | None = None


class Share(_SettingsTable):
    index: Annotated[int, Meta(ge=0)] = 0
    count: Annotated[int, Meta(ge=1)] = 1

    def holds(self, session: str) -> bool:
        return zlib.crc32(session.encode()) % self.count == self.index


class MetricsSettings(_SettingsTable):
    listen: str | None = None


class Otlp(_SettingsTable):
    endpoint: str | None = None
    interval_seconds: Positive = 10


class Settings(_SettingsTable):
    hang_after_seconds: Positive = 10
    store: Store = field(default_factory=Store)
    broker: Broker = field(default_factory=Broker)
    listen: Listen = field(default_factory=Listen)
    share: Share = field(default_factory=Share)
    metrics: MetricsSettings = field(default_factory=MetricsSettings)
    otlp: Otlp = field(default_factory=Otlp)

    @property
    def store_path(self) -> Path:
        return self.store.path or default_store()

    @property
    def external_broker(self) -> BrokerAddress | None:
        if self.broker.url in (None, "local"):
            return None
        parsed = BrokerAddress.parse(self.broker.url or "")
        return replace(parsed, password_file=self.broker.password_file, ca_file=self.broker.ca_file)

    def check(self) -> None:
        """What only shows when several settings are seen together."""
        listen, external = self.listen, self.external_broker
        if external and listen != Listen():
            raise OptapError("[listen] is for the embedded broker, so it cannot go with a broker's URL")
        if self.broker.password_file and not (external and external.username):
            raise OptapError("broker.password_file needs a user in the broker's URL, as in mqtts://USER@HOST")
        if self.broker.ca_file and not (external and external.scheme == "mqtts"):
            raise OptapError("broker.ca_file needs a broker's URL that begins with mqtts://")
        if self.share.index >= self.share.count:
            raise OptapError(f"share.index counts from 0, so it must be below share.count, which is {self.share.count}")
        if self.share.count > 1 and not external:
            raise OptapError("daemons that share sessions need one external broker: set broker.url")
        if not listen.tcp and (listen.username or listen.password_file or listen.certificate_file or listen.key_file):
            raise OptapError("the user, password and certificate in [listen] are for TCP: set listen.tcp")
        if listen.password_file and not listen.username:
            raise OptapError("listen.password_file needs listen.username")
        if bool(listen.certificate_file) != bool(listen.key_file):
            raise OptapError("listen.certificate_file and listen.key_file go together")
        for address in filter(None, (listen.tcp, self.metrics.listen)):
            split_host_port(address)
        if external:
            external.checked()


def default_store() -> Path:
    state = os.environ.get("XDG_STATE_HOME")
    return (Path(state) if state else Path.home() / ".local/state") / "optap/sessions"


def split_host_port(address: str) -> tuple[str, int]:
    """A missing host is loopback."""
    found = re.fullmatch(r"(?:(?:\[([^\]\0]+)\]|([^:\[\]/\s\0]*)):)?([0-9]{1,5})", address)
    if not found or int(found[3]) > 65535:
        raise OptapError(f"{address!r} is not an address to listen on: use HOST:PORT, as in 127.0.0.1:9464")
    return found[1] or found[2] or "127.0.0.1", int(found[3])


def read_settings(path: Path) -> Settings:
    """Relative paths in the file start at its folder."""

    def to_path(_type: type, value: Any) -> Path:
        if not isinstance(value, str) or not value or "\0" in value:
            raise ValueError("Expected a path")
        return path.parent / os.path.expanduser(value)  # noqa: PTH111

    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
        _refuse_unknown_keys(table, Settings, "")
        return msgspec.convert(table, Settings, dec_hook=to_path)
    except OSError as error:
        raise OptapError(f"cannot read {path}: {describe(error)}") from None
    except UnicodeError:
        raise OptapError(f"{path} is not UTF-8 text, as TOML must be") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise OptapError(f"{path} is not valid TOML: {describe(error)}") from None
    except msgspec.ValidationError as error:
        problem, _, key = str(error).replace(" | null", "").replace("`", "").partition(" - at $.")
        raise OptapError(f"{path}: {key + ': ' if key else ''}{problem[0].lower()}{problem[1:]}") from None


def _refuse_unknown_keys(table: dict[str, Any], section: type[Struct], prefix: str) -> None:
    known = {each.name: each.type for each in msgspec.structs.fields(section)}
    for key, value in table.items():
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            hint = f"did you mean {prefix}{close[0]}?" if close else f"there are {', '.join(known)}"
            raise msgspec.ValidationError(f"there is no setting {prefix}{key}: {hint}")
        if isinstance(value, dict) and isinstance(known[key], type) and issubclass(known[key], _SettingsTable):
            _refuse_unknown_keys(value, known[key], f"{key}.")
