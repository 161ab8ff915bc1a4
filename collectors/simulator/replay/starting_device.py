"""Which entry of the catalog a fit changes, or adds."""

from __future__ import annotations

import re
from typing import Any

from optap.collectors.simulator.replay.fitting import changed
from optap.errors import OptapError
from optap.hardware.catalog import DeviceModel, catalog_with, choose, match_device, own_catalog
from optap.query.query import Query
from optap.records import DEVICES
from optap.util.user_files import read_toml


def starting_device(
    queries: list[Query], device: str | None, name: str | None
) -> tuple[DeviceModel, dict[str, dict[str, Any]]]:
    """The device to start from and, if it is a new one, what its table must state, by source."""
    known = catalog_with(read_toml(own_catalog()) if own_catalog().exists() else {}, str(own_catalog()))
    rows = [row for query in queries for row in query.table(DEVICES).to_pylist() if row["runtime"] != "host"]
    if not rows or any(row["simulated"] for row in rows):
        raise OptapError("a fit needs times measured on a real device, and not on a CPU or a simulated one")
    named = [row for row in rows if row["name"] not in ("", "unknown")]
    if len(products := {row["name"] for row in (named if device else rows)}) > 1:
        raise OptapError(f"the devices differ ({', '.join(sorted(products))}): fit one kind at a time")
    product, cores, memory_bytes = ((named or rows)[0][column] for column in ("name", "cores", "memory_bytes"))
    own, is_named = match_device(product, memory_bytes, known), bool(named)
    model = known[choose("device", device, known)] if device else own
    if model is None:
        lack = f"the catalog has no {product!r}" if is_named else "the trace does not name its device"
        raise OptapError(f"{lack}: give the most similar device with --device")
    if name is None and own is None and is_named:
        name = re.sub(r"^(NVIDIA|AMD) (GeForce |Instinct )?|[^\w-]", "", product)
    if name is None:
        if own and own is not model:
            raise OptapError(f"the times are of a {own.name}, and would spoil the {model.name}: add one with --name")
        return model, {}
    if taken := next((each for each in known.values() if each.name.lower() == name.lower()), None):
        if taken is not own and taken is not model:
            raise OptapError(f"the catalog already has a {taken.name}: choose another --name")
        return taken, {}
    if not re.fullmatch(r"\w[\w.-]*", name) or name in ("sources", "defaults"):
        raise OptapError(f"{name!r} cannot name a device: use letters, digits and hyphens")
    stated: dict[str, dict[str, Any]] = {"": {"like": model.name}, "what the device reports": {}}
    if own is None and is_named:
        stated[""]["products"] = f"^{re.escape(product)}$"
        if memory_bytes:
            stated["what the device reports"]["memory_gib"] = max(1, round(memory_bytes / 2**30))
        if cores:
            stated["what the device reports"]["cores"] = cores
            rates = {dtype: round(rate * cores / model.cores, 2) for dtype, rate in model.tflops.items()}
            stated[f"assumed: the {model.name}'s for each core"] = {"tflops": rates}
    figures = {key: value for source, values in stated.items() if source for key, value in values.items()}
    return changed(model, figures | {"name": name}), stated
