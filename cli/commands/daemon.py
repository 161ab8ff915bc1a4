"""optap daemon"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from optap.daemon.health import Health
from optap.daemon.settings import Settings, read_settings, split_host_port
from optap.plugins import Sink
from optap.recording.tuning import tune_own_process
from optap.sinks.terminal.messages import say

if TYPE_CHECKING:
    from optap.daemon.service import Daemon


@click.command()
@click.option(
    "--config", type=click.Path(path_type=Path), metavar="FILE", help="Settings in TOML. Flags override them."
)
@click.option(
    "--store",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where the sessions go.  [default: ~/.local/state/optap/sessions]",
)
@click.option("--broker", metavar="URL", help="Join this MQTT broker, instead of running one on a private socket.")
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics at /metrics on this address.")
def daemon(config: Path | None, store: Path | None, broker: str | None, metrics: str | None) -> None:
    """Store every session that jobs report, until stopped.

    \b
    optap daemon
    optap run --broker local --session job1 -- python train.py
    optap daemon --broker mqtts://daemon@broker.example --store /data/optap
    """
    settings = read_settings(config) if config else Settings()
    settings.store.path = store or settings.store.path
    settings.broker.url = broker or settings.broker.url
    settings.metrics.listen = metrics or settings.metrics.listen
    settings.check()
    for number in (signal.SIGTERM, signal.SIGINT):  # until the event loop takes them over, there is nothing to save
        signal.signal(number, lambda *_: os._exit(0))
    tune_own_process()
    import asyncio

    from optap.daemon.service import Daemon

    with ExitStack() as stack:
        health = Health()
        asyncio.run(_serve(Daemon(settings, say, _exporters(settings, health, stack), health)))
    say("stopped")


def _exporters(settings: Settings, health: Health, stack: ExitStack) -> dict[str, Callable[[Path], Sink]]:
    openers: dict[str, Callable[[Path], Sink]] = {}
    if settings.metrics.listen:
        from optap.sinks.metrics.prometheus import PrometheusExporter

        host, port = split_host_port(settings.metrics.listen)
        prometheus = stack.enter_context(closing(PrometheusExporter(host, port, health, settings.hang_after_seconds)))
        say(f"metrics are at http://{f'[{host}]' if ':' in host else host}:{prometheus.port}/metrics")
        openers["prometheus"] = prometheus.open_sink
    if settings.otlp.endpoint:
        from optap.sinks.metrics.otlp import OtlpExporter

        otlp = OtlpExporter(
            settings.otlp.endpoint, health, say, settings.otlp.interval_seconds, settings.hang_after_seconds
        )
        openers["otlp"] = stack.enter_context(closing(otlp)).open_sink
    return openers


async def _serve(daemon: Daemon) -> None:
    import asyncio

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, daemon.stop)
    await daemon.run(findable=True)
