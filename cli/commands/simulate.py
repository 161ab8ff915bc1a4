"""optap simulate"""

from __future__ import annotations

import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from optap.cli.options import make_plan, recording_options
from optap.cli.session_argument import find_session
from optap.errors import OptapError
from optap.recording.plan import Ending, Plan
from optap.recording.tuning import tune_own_process
from optap.sinks.terminal.messages import say

if TYPE_CHECKING:
    from optap.collectors.simulator.workloads.feeds import SimulatedSource

_JOB_FAILED = 1


@click.command()
@click.argument("what", metavar="[WORKLOAD|SESSION]", default="transformer")
@click.option(
    "--device", metavar="NAME", help="One that `optap devices` lists.  [default: the workload's or session's, or H100]"
)
@click.option("--ranks", type=click.IntRange(1, 4096), metavar="N", help="[default: the workload's, or 1]")
@click.option("--steps", type=click.IntRange(1, 10**9), metavar="N", help="[default: the workload's, or 10]")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, metavar="N")
@click.option("--paced", is_flag=True, help="Run a workload in real time from now, as live views and alerts need.")
@recording_options
def simulate(
    what: str,
    device: str | None,
    ranks: int | None,
    steps: int | None,
    seed: int,
    paced: bool,
    output: Path | None,
    broker: str | None,
    drain_timeout: float,
) -> None:
    """Run a workload on simulated devices, or re-cost a session on another device.

    WORKLOAD is transformer, decode, cnn or a .toml file; the same seed gives the same frames. SESSION is a session or
    another profiler's file, with shapes. Needs no accelerator and no PyTorch. Exits with 1 if the simulated job hangs
    or runs out of memory.

    \b
    optap simulate -o sim1
    optap simulate decode --device Ascend910B3 --ranks 4 --steps 100
    optap simulate run1 --device MI300X -o run1-on-mi300x
    optap simulate rehearsal.toml --paced --broker local
    """
    tune_own_process()
    import msgspec

    from optap.collectors.simulator.replay.retarget import own_device, retarget
    from optap.collectors.simulator.workloads.feeds import RealTimeFeed, SimulatedSource
    from optap.collectors.simulator.workloads.files import SHIPPED, find_workload, is_workload
    from optap.collectors.simulator.workloads.simulation import Simulation
    from optap.hardware.catalog import find_device
    from optap.session import load

    model = find_device(device) if device is not None else None
    plan = make_plan(["optap", *sys.argv[1:]], output, broker, drain_timeout)
    ending, completes = Ending(), True
    stored = None if what.lower() in SHIPPED else find_session(what)
    if not stored and is_workload(what):
        chosen = {"device": device, "ranks": ranks, "steps": steps}
        workload = msgspec.structs.replace(
            find_workload(what), **{key: value for key, value in chosen.items() if value}
        )
        try:
            simulation = Simulation(workload, seed)
        except OptapError as error:
            raise OptapError(f"{what}: {error}") from None
        completes = simulation.completes
        feed = (
            RealTimeFeed(simulation.harvests(time.time_ns()), ending.reach)
            if paced
            else SimulatedSource(simulation.harvests())
        )
    elif ranks or steps or paced:
        raise OptapError(f"--ranks, --steps and --paced are for workloads, and {what} is not one")
    else:
        query = load(stored or what).query
        model = model or own_device(query)
        reason = "" if model else ", since it names no device of the catalog: choose one with --device"
        model = model or find_device("H100")
        feed = SimulatedSource(retarget(query, model))
        say(f"costing {what} on a simulated {model.name}{reason}")
    if not paced:
        ending.reach()  # there is nothing to wait for
    if status := _record(plan, feed, ending) or (0 if completes else _JOB_FAILED):
        click.get_current_context().exit(status)


def _record(plan: Plan, feed: SimulatedSource, ending: Ending) -> int:
    """A signal ends the session where it is, and gives the exit status. A second one stops waiting for a daemon."""
    import asyncio

    from optap.recording.pipeline import record
    from optap.sinks.terminal.outcome import show_outcome
    from optap.store.manifest import create_session

    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        if received:
            ending.hurry()
        received.append(number)
        feed.stopped = True
        ending.reach()

    if plan.directory:
        create_session(plan.directory, plan.session)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    show_outcome(plan, asyncio.run(record(plan, [feed], ending, say)))
    return 128 + received[0] if received else 0
