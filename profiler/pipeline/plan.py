"""What to record and where it goes. Light to import, so that the program can start first."""

from __future__ import annotations

import secrets
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from optap.bus.address import BrokerAddress
from optap.errors import describe
from optap.masking import mask_command
from optap.text import valid

# Tells optap.profile() in the program which session to join. Empty when a daemon stores it.
SESSION_VARIABLE = "OPTAP_SESSION_DIRECTORY"


def new_session_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def describe_failure(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return valid(f"recording stopped: {type(error).__name__}: {describe(error)}")


@dataclass
class Plan:
    command: list[str]
    directory: Path | None  # None leaves storing to a daemon
    broker: BrokerAddress | None = None  # None starts an embedded one
    drain_timeout_s: float = 30
    session: str = field(default_factory=new_session_name)
    started_ns: int = field(default_factory=time.time_ns)
    spool_folder: Path | None = None  # None is the working directory, or failing that the temporary one
    spool_bytes: int = 1 << 30
    full_command: bool = False  # keep the arguments that could be secrets

    @property
    def shown_command(self) -> list[str]:
        """All of the command that may leave this process."""
        return [valid(word) for word in (self.command if self.full_command else mask_command(self.command))]


class Ending:
    """How other threads steer a running pipeline."""

    def __init__(self) -> None:
        self.ready = threading.Event()  # set by the pipeline once it is collecting, or has failed
        self.reached = threading.Event()
        self.reached_at = 0.0
        self.exit_status: int | None = None
        self.interrupted = False
        self.hurried = False  # stop waiting for a daemon

    def reach(self, exit_status: int | None = None, *, interrupted: bool = False) -> None:
        self.exit_status, self.interrupted = exit_status, interrupted
        self.reached_at = time.monotonic()
        self.reached.set()

    def hurry(self) -> None:
        self.hurried = True
