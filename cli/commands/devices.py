"""optap devices"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from optap.cli.options import table_options
from optap.sinks.files.output import check_output
from optap.sinks.terminal.messages import say

if TYPE_CHECKING:
    from optap.hardware.catalog import DeviceModel
    from optap.hardware.identity import Identity

_LISTED = ["name", "vendor", "arch", "family", "db_id", "cores", "memory_gib", "matrix_tflops", "memory_gb_per_s"]
_DEFAULT_SOURCE = "assumed: the default"


@click.command()
@click.argument("name", required=False)
@table_options
def devices(name: str | None, format: str, output: Path | None) -> None:
    """List the device catalog, or show one device's identity, figures and their sources.

    NAME is a catalog name, an Ascend SoC, a compute capability or an AMD target.

    \b
    optap devices
    optap devices Ascend910B3
    optap devices gfx90a:sramecc+:xnack+ --format json
    """
    import pandas as pd

    from optap.hardware.catalog import catalog, own_catalog, suggest
    from optap.sinks.results import emit
    from optap.util import text

    check_output(output, own_catalog())
    models = {model.name.lower(): model for model in catalog().values()}
    if name is None:
        rows = [_row(model.identity, model) for model in models.values()]
        emit(pd.DataFrame(rows)[_LISTED] if format == "table" else pd.DataFrame(rows), format, output)
        return
    name = text.valid(name)
    model = models.get(name.lower())
    identity = _identify(name, model)
    if model is None:
        emit(pd.DataFrame([vars(identity)]), format, output)
        if close := suggest(name, (model.name for model in models.values())):
            say(f"the catalog has no {name!r}: did you mean {close}?")
    elif format == "table":
        emit(pd.DataFrame(_with_sources(identity, model), columns=["figure", "value", "source"]), format, output)
    else:
        sources = {f"{figure}_source": model.sources.get(figure, _DEFAULT_SOURCE) for figure in model.figures()}
        emit(pd.DataFrame([_row(identity, model) | sources]), format, output)


def _identify(name: str, model: DeviceModel | None) -> Identity:
    from optap.hardware.identity import resolve

    identity = model.identity if model else resolve(name)
    if identity.vendor != "amd":
        return identity
    # As a profiled process with this environment would see it.
    target = os.environ.get("MIOPEN_DEVICE_ARCH") or (model.target if model else name)
    enforced = os.environ.get("MIOPEN_DEBUG_ENFORCE_DEVICE")
    return resolve(model.name if model else "", vendor="amd", target=target, enforced=enforced)


def _row(identity: Identity, model: DeviceModel) -> dict[str, Any]:
    figures = model.figures()
    rates = {f"{precision}_tflops": rate for precision, rate in figures.pop("tflops").items()}
    return {**vars(identity), "matrix_tflops": model.matrix_tflops, **figures, **rates}


def _with_sources(identity: Identity, model: DeviceModel) -> list[tuple[str, str, str]]:
    rows = [(field, str(value), "") for field, value in vars(identity).items() if value is not None]
    for figure, value in model.figures().items():
        source = model.sources.get(figure, _DEFAULT_SOURCE)
        parts = (
            {f"tflops.{precision}": rate for precision, rate in value.items()}
            if figure == "tflops"
            else {figure: value}
        )
        rows += [(part, f"{amount:,g}", source) for part, amount in parts.items()]
    return rows
