"""Options that several commands share."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from optap.errors import OptapError
from optap.recording.plan import Plan
from optap.transport.address import BrokerAddress
from optap.transport.status import NAME_PATTERN

if TYPE_CHECKING:
    from optap.ingest.totals import RowCounts

Command = TypeVar("Command", bound=Callable[..., Any])


def _note_session(context: click.Context, _option: click.Parameter, name: str | None) -> None:
    if name is not None and not NAME_PATTERN.match(name):
        raise OptapError(
            f"{name!r} is not a session name: use up to 128 letters, digits and . _ -, starting with a letter or digit"
        )
    context.meta["optap.session"] = name


def output_option(metavar: str, help: str, required: bool = False) -> Callable[[Command], Command]:
    path = click.Path(path_type=Path, readable=False)
    return click.option("-o", "--output", type=path, required=required, metavar=metavar, help=help)


def recording_options(command: Command) -> Command:
    for option in (
        click.option(
            "--drain-timeout",
            type=click.FloatRange(min=0),
            default=30,
            show_default=True,
            metavar="SECONDS",
            help="How long to wait for a silent daemon at the end, before keeping the rest in a spool.",
        ),
        click.option(
            "--session",
            metavar="NAME",
            expose_value=False,
            callback=_note_session,
            help="Name the session. A daemon stores the ranks and hosts of a job that give one name together.",
        ),
        click.option(
            "--broker",
            envvar="OPTAP_BROKER",
            metavar="URL",
            help="Use this MQTT broker (mqtt://, mqtts://, unix:// or local). Without -o, a daemon there stores "
            "the session.",
        ),
        output_option("DIR", "A new or empty folder for the session.  [default: optap-DATE-TIME-ID]"),
    ):
        command = option(command)
    return command


def make_plan(command: list[str], output: Path | None, broker: str | None, drain_timeout: float) -> Plan:
    plan = Plan(command, output, BrokerAddress.parse(broker).checked() if broker else None, drain_timeout)
    plan.make_totals = _running_totals
    plan.session = click.get_current_context().meta["optap.session"] or plan.session
    if output is None and not broker:
        plan.directory = Path(f"optap-{plan.session}")
    if folder := os.environ.get("OPTAP_SPOOL_DIR"):
        plan.spool_folder = Path(folder)
        if plan.directory is None and not plan.spool_folder.is_dir():
            raise OptapError(f"OPTAP_SPOOL_DIR names {folder}, which is not a folder")
    if limit := os.environ.get("OPTAP_SPOOL_BYTES"):
        if not (limit.isascii() and limit.isdigit()):
            raise OptapError(f"OPTAP_SPOOL_BYTES must be a whole number of bytes, not {limit!r}")
        plan.spool_bytes = int(limit)
    return plan


def _running_totals() -> RowCounts:
    from optap.analysis.running_totals import RunningTotals

    return RunningTotals()


def table_options(command: Command, formats: tuple[str, ...] = ("table", "csv", "json")) -> Command:
    command = output_option("FILE", "Write here instead of to stdout.")(command)
    return click.option("--format", type=click.Choice(formats), default="table", show_default=True)(command)


def page_options(command: Command) -> Command:
    return table_options(command, ("table", "csv", "json", "html"))


def check_destination(format: str, output: Path | None) -> None:
    if format == "html" and output is None and sys.stdout and sys.stdout.isatty():
        raise OptapError("the HTML page is too large for a terminal: name a file for it, as in -o report.html")
