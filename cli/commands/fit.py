"""optap fit"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from optap.cli.session_argument import SessionPath, titles
from optap.errors import OptapError
from optap.sinks.terminal.messages import say
from optap.util.text import valid

if TYPE_CHECKING:
    from optap.collectors.simulator.replay.fitting import Fit, Measurements
    from optap.hardware.catalog import DeviceModel


@click.command()
@click.argument("paths", metavar="SESSION...", nargs=-1, required=True, type=SessionPath())
@click.option("--device", metavar="NAME", help="The device to start from.  [default: the session's]")
@click.option("--name", metavar="NAME", help="Add a device of this name, and leave the other as it is.")
@click.option("--figure", "figures", metavar="KEY", multiple=True, help="Fit only this figure. May be repeated.")
@click.option("--dry-run", is_flag=True, help="Show the figures and errors, and write nothing.")
def fit(paths: tuple[Path, ...], device: str | None, name: str | None, figures: tuple[str, ...], dry_run: bool) -> None:
    """Fit a device of the catalog to your own traces of it, and save it in your devices.toml.

    SESSION is a session or another profiler's file, with shapes and times measured on the device. Figures that it
    does not determine stay as they are.

    \b
    optap fit trace.json
    optap fit run1 run2 --device RTX4090 --name RTX4070Super
    """
    from optap.collectors.simulator.replay import fitting
    from optap.collectors.simulator.replay.starting_device import starting_device
    from optap.hardware.catalog import own_catalog
    from optap.hardware.own_catalog import save_device
    from optap.session import load

    if unknown := [figure for figure in figures if figure not in fitting.FIGURES]:
        raise OptapError(f"{unknown[0]!r} cannot be fitted: choose from {', '.join(fitting.FIGURES)}")
    queries = [load(path).query for path in paths]
    model, stated = starting_device(queries, device, name)
    sessions = [fitting.Measurements(query, model) for query in queries]
    for path, measured in zip(paths, sessions, strict=True):
        if not measured.measured_ns.sum():
            raise OptapError(
                f"{path} has nothing to fit to: that needs ops with shapes, and times measured on a device"
            )
    fitted = fitting.fit([(measured, model) for measured in sessions], figures)
    labels = [valid(title) for title in titles(*paths)]
    _show(model, fitted, dict(zip(labels, sessions, strict=True)))
    if not dry_run:
        save_device(own_catalog(), model.name, stated | {f"fitted to {', '.join(labels)}": fitted.figures})
        say(f"saved {model.name} in {own_catalog()}")


def _show(model: DeviceModel, fitted: Fit, sessions: dict[str, Measurements]) -> None:
    import pandas as pd

    from optap.collectors.simulator.replay.fitting import changed
    from optap.sinks.results import emit

    rows: list[tuple[str, ...]] = [
        (key, f"{getattr(model, key):,g}", f"{value:,g}") for key, value in fitted.figures.items()
    ]
    both = (model, changed(model, fitted.figures))
    for label, measured in sessions.items():
        rows.append((f"{label}: error of the total", *(f"{measured.error(each):+.0%}" for each in both)))
        rows.append((f"{label}: error op by op", *(f"{measured.typical_error(each):.0%}" for each in both)))
    emit(pd.DataFrame(rows, columns=["figure", "before", "after"]), "table", None)
    share = sum(each.measured_ns.sum() for each in sessions.values()) / sum(
        each.recorded_ns for each in sessions.values()
    )
    say(f"the errors are those of the {share:.0%} of device time that has a cost model, and that the fit has seen")
    if fitted.undetermined:
        say(f"too little evidence to change {', '.join(fitted.undetermined)}")
    if capped := [key for key, value in fitted.figures.items() if key.endswith("efficiency") and value == 1]:
        say(f"{', '.join(capped)} reached 1: the peak rates that `optap devices {model.name}` shows may be too low")
