"""What to record and where it goes. Light to import, so that the program can start first."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from optap.errors import describe
from optap.store.metadata import new_session_name
from optap.transport.address import BrokerAddress
from optap.util.masking import mask_command
from optap.util.text import valid

if TYPE_CHECKING:
    from optap.ingest.consumer import Consumer
    from optap.ingest.totals import RowCounts
    from optap.transport.status import Status

# Tells optap.profile() in the program which session to join. Empty when a daemon stores it.
SESSION_VARIABLE = "OPTAP_SESSION_DIRECTORY"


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
    has_budget: bool = False
    make_totals: Callable[[], RowCounts] | None = None  # for more than counts of rows; called once the program runs

    @property
    def shown_command(self) -> list[str]:
        """All of the command that may leave this process."""
        return [valid(word) for word in (self.command if self.full_command else mask_command(self.command))]


@dataclass
class Outcome:
    status: Status  # its `dropped` includes what a daemon dropped
    totals: RowCounts
    consumer: Consumer | None  # None when storing was left to a daemon
    delivered: bool = True  # false when that daemon did not acknowledge everything
    folder: str = ""  # where it stored the session, on its own host
    members: int = 1  # how many producers that session has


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
