"""The device catalog, and one device's identity and figures, as frames."""

from __future__ import annotations

import os
from typing import Any

import pandas as pd

from optap.hardware.catalog import DeviceModel, catalog, suggest
from optap.hardware.identity import Identity, resolve

_LISTED = ["name", "vendor", "arch", "family", "db_id", "cores", "memory_gib", "matrix_tflops", "memory_gb_per_s"]
_DEFAULT_SOURCE = "assumed: the default"


def list_devices(*, for_people: bool = False) -> pd.DataFrame:
    rows = pd.DataFrame([_row(model.identity, model) for model in _models().values()])
    return rows[_LISTED] if for_people else rows


def describe_device(name: str, *, for_people: bool = False) -> pd.DataFrame:
    """One row or, for people, a row per figure. A device that the catalog lacks has only its identity."""
    model = _models().get(name.lower())
    identity = _identify(name, model)
    if model is None:
        return pd.DataFrame([vars(identity)])
    if for_people:
        return pd.DataFrame(_with_sources(identity, model), columns=["figure", "value", "source"])
    sources = {f"{figure}_source": model.sources.get(figure, _DEFAULT_SOURCE) for figure in model.figures()}
    return pd.DataFrame([_row(identity, model) | sources])


def similar_name(name: str) -> str | None:
    """For a name that the catalog lacks."""
    return None if name.lower() in _models() else suggest(name, (model.name for model in _models().values()))


def _models() -> dict[str, DeviceModel]:
    return {model.name.lower(): model for model in catalog().values()}


def _identify(name: str, model: DeviceModel | None) -> Identity:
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
