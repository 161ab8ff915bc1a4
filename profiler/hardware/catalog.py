"""The device catalog: configs/devices.toml, and whatever the user's own file adds to it."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from optap.errors import OptapError, describe
from optap.hardware.identity import Identity, resolve
from optap.util.user_files import own_file, own_path, read_toml

CATALOG_VARIABLE = "OPTAP_DEVICES"

# "vector" is the float32 rate outside the matrix units, and "tf32" stands for Ascend's HF32 too.
Precision = Literal["float64", "float32", "tf32", "float16", "bfloat16", "float8", "float4", "int8", "vector"]
_Amount = Annotated[float, msgspec.Meta(ge=1e-3, le=1e9)]
_Share = Annotated[float, msgspec.Meta(ge=0.01, le=1)]
_Whole = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
_NOT_FIGURES = ("name", "vendor", "target", "products", "sources")


class DeviceModel(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """docs/simulator.md explains each figure."""

    name: str
    vendor: str
    target: str
    cores: _Positive
    memory_gib: _Positive
    memory_gb_per_s: _Amount
    tflops: dict[Precision, _Amount]
    cache_mib: _Whole
    link_gb_per_s: _Amount
    host_gb_per_s: _Amount
    host_efficiency: _Share
    pageable_gb_per_s: _Amount
    transfer_ns: _Whole
    devices_per_host: _Positive
    network_gb_per_s: _Amount
    link_efficiency: _Share
    collective_ns: _Whole
    link_hop_ns: _Whole
    network_hop_ns: _Whole
    launch_call_ns: _Whole
    launch_ns: _Whole
    matrix_launch_ns: _Whole
    phase_share: _Amount
    round_trip_share: _Amount
    memory_efficiency: _Share
    cache_speedup: _Amount
    indexing_flops: _Whole
    matrix_efficiency: _Share
    float32_efficiency: _Share
    tile_load_efficiency: _Share
    tile_startup_depth: _Whole
    convolution_efficiency: _Share
    plain_convolution_speed: _Amount
    convolution_phases: _Positive
    thin_convolution_slowdown: _Amount
    attention_efficiency: _Share
    attention_startup_keys: _Whole
    efficient_attention_speed: _Amount
    cudnn_attention_speed: _Amount
    vector_cores: _Whole = 0  # Ascend only, as are the next four
    max_events: _Whole = 0
    ai_cpu_launch_ns: _Whole = 0
    ai_cpu_gb_per_s: _Whole = 0
    dsa_numbers_per_ns: _Whole = 0
    products: str = ""  # a pattern for the names that runtimes report
    sources: dict[str, str] = {}  # by figure

    def __post_init__(self) -> None:
        if not {"float16", "vector"} <= self.tflops.keys():
            raise ValueError("`tflops` needs at least `float16` and `vector`")
        try:
            re.compile(self.products)
        except re.error as error:
            raise ValueError(f"`products` is not a regular expression: {error}") from None

    @property
    def identity(self) -> Identity:
        return resolve(self.name, vendor=self.vendor, target=self.target)

    @property
    def matrix_tflops(self) -> float:
        """The dense peak for 16-bit matrix products."""
        return self.tflops["float16"]

    def peak_tflops(self, dtype: str, *, matrix: bool = True) -> float:
        """For a dtype as sessions spell it, or "tf32". One that the matrix units lack runs at a wider one's rate."""
        rates: dict[str, float] = {str(precision): rate for precision, rate in self.tflops.items()}
        if not matrix:
            return rates["vector"] / (2 if dtype in ("float64", "complex128") else 1)
        precision = dtype[:6] if dtype.startswith(("float8", "float4")) else dtype
        while precision not in rates:
            precision = _WIDER.get(precision, "vector")
        return rates[precision]

    def figures(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        return {name: value for name, value in fields.items() if name not in _NOT_FIGURES and value}


_WIDER = {"float4": "float8", "float8": "float16", "int8": "float16", "bfloat16": "float32", "tf32": "float32"}


def own_catalog() -> Path:
    """The user's additions. The file need not exist."""
    return own_path("devices.toml", CATALOG_VARIABLE)


def catalog() -> dict[str, DeviceModel]:
    own = own_file("devices.toml", CATALOG_VARIABLE)
    return catalog_with(read_toml(own) if own else {}, str(own))


def catalog_with(tables: dict[str, Any], path: str) -> dict[str, DeviceModel]:
    """The shipped devices and those of a file's tables."""
    models = dict(_shipped())
    _extend(models, dict(tables), path)
    return models


def find_device(name: str) -> DeviceModel:
    devices = catalog()
    return devices[choose("device", name, devices)]


def match_device(
    name: str, memory_bytes: int | None = None, among: dict[str, DeviceModel] | None = None
) -> DeviceModel | None:
    """The entry for a row of the devices frame, by its name. Memory tells a product's variants apart."""
    models = list((among or catalog()).values())[::-1]  # the user's come first
    found = [model for model in models if model.name.lower() == name.lower()]
    if not found and " MIG " not in name:  # a slice of a device has only some of its cores and bandwidth
        found = [model for model in models if model.products and re.search(model.products, name)]
    if isinstance(memory_bytes, int | float) or hasattr(memory_bytes, "__index__"):  # not None, nor pandas' NA
        return min(found, key=lambda model: abs((model.memory_gib << 30) - (memory_bytes or 0)), default=None)
    return max(found, key=lambda model: (f"{model.memory_gib}GB" in name, model.memory_gib), default=None)


def choose(what: str, name: str, known: Iterable[str]) -> str:
    """The known spelling of `name`, in any case."""
    spellings = {candidate.lower(): candidate for candidate in known}
    if name.lower() in spellings:
        return spellings[name.lower()]
    close = suggest(name, spellings.values())
    hint = f"did you mean {close}?" if close else f"choose from {_some(list(spellings.values()))}"
    raise OptapError(f"no simulated {what} is named {name!r}: {hint}")


def suggest(name: str, known: Iterable[str]) -> str | None:
    spellings = {candidate.lower(): candidate for candidate in known}
    # Part of a name may be a whole family's, as 910B and Ascend950 are.
    holding = [candidate for spelling, candidate in spellings.items() if name[1:] and name.lower() in spelling]
    if holding:
        return holding[0] if len(holding) == 1 else f"one of {_some(holding)}"
    close = difflib.get_close_matches(name.lower(), spellings, 1)
    return spellings[close[0]] if close else None


def _some(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


class _CatalogEntry(msgspec.Struct):
    """The keys of a table that are not its device's own."""

    like: str | None = None
    chips: dict[str, dict[str, Any]] | None = None
    sources: dict[str, list[str]] = {}
    tflops: dict[str, Any] = {}
    clock_mhz: _Positive | None = None
    flops_per_cycle: dict[Precision, _Positive] = {}


@functools.cache
def _shipped() -> dict[str, DeviceModel]:
    models: dict[str, DeviceModel] = {}
    _extend(models, {name: table for name, table in _shipped_tables().items() if name != "defaults"}, "devices.toml")
    return models


@functools.cache
def _shipped_tables() -> dict[str, Any]:
    return read_toml(files("optap.configs") / "devices.toml")


def default_figures() -> dict[str, Any]:
    """Those of a device that states none, with their `sources`."""
    figures = dict(_shipped_tables()["defaults"])
    cited = _cited(figures.pop("sources"), _shipped_tables()["sources"])
    return figures | {"sources": {figure: f"the default: {source}" for figure, source in cited.items()}}


def _cited(sources: dict[str, list[str]], citations: dict[str, str]) -> dict[str, str]:
    return {figure: citations.get(source, source) for source, figures in sources.items() for figure in figures}


def _extend(models: dict[str, DeviceModel], tables: dict[str, Any], path: str) -> None:
    name = "sources"
    try:
        citations = msgspec.convert(tables.pop(name, {}), dict[str, str])
        for name, table in tables.items():
            # A family's chips share what they do not state.
            for chip, own in (msgspec.convert(table, _CatalogEntry).chips or {name: {}}).items():
                spelling = next((known for known in models if known.lower() == chip.lower()), chip)
                models[spelling] = _model(spelling, table | own, models, citations, path)
    except (msgspec.ValidationError, OptapError) as error:
        raise OptapError(f"{path}, [{name}]: {describe(error)}") from None


def _model(
    name: str, table: dict[str, Any], earlier: dict[str, DeviceModel], citations: dict[str, str], file: str
) -> DeviceModel:
    entry = msgspec.convert(table, _CatalogEntry)
    stated = {key: value for key, value in table.items() if key not in _CatalogEntry.__struct_fields__}
    base: dict[str, Any] = {"vendor": "unknown", "target": name, "tflops": {}, **default_figures()}
    if name in earlier and not entry.like:  # a correction to a shipped entry
        base = msgspec.structs.asdict(earlier[name])
    elif entry.like:
        other = earlier[choose("device", entry.like, earlier)]
        borrowed = {figure: f"as {other.name}: {source}" for figure, source in other.sources.items()}
        base = msgspec.structs.asdict(other) | {"products": "", "sources": borrowed}
        if entry.chips:
            base["target"] = name
    fields = base | stated | {"name": name}
    fields["vendor"] = msgspec.convert(fields["vendor"], str).lower()
    rates = entry.tflops
    if bool(entry.flops_per_cycle) != bool(entry.clock_mhz):
        raise OptapError("`clock_mhz` and `flops_per_cycle` give `tflops` only together")
    if entry.clock_mhz:
        cycles_per_ps = msgspec.convert(fields.get("cores"), _Positive) * entry.clock_mhz / 1e6
        rates = {dtype: round(flops * cycles_per_ps, 2) for dtype, flops in entry.flops_per_cycle.items()} | rates
    cited = _cited(entry.sources, citations)
    uncited = dict.fromkeys([*stated, *(["tflops"] if rates else [])], file)
    sources = {key: text for key, text in (base["sources"] | uncited | cited).items() if key not in _NOT_FIGURES}
    return msgspec.convert(fields | {"tflops": base["tflops"] | rates, "sources": sources}, DeviceModel)
