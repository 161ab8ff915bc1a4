"""How long work takes on a device: a roofline with a fixed cost per launch, and an efficiency that follows from size.

Whatever was measured or fitted is a figure of the device, in the catalog.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from optap.collectors.simulator.model.work import COLLECTIVES, KernelWork, Product
from optap.frameworks.tensors import dtype_bytes
from optap.hardware.catalog import DeviceModel

_ROOF_SHARPNESS = 3  # arithmetic and traffic overlap, but not perfectly where they are about equal
_FULL_TILE = 128
_POWERS = 2 ** np.arange(9)
_VECTOR_BYTES = 16  # rows that are not a multiple of this are loaded with narrower loads
_CHANNELS_AT_ONCE = 8  # the matrix units take a convolution's channels in such groups
_WINOGRAD_SAVING = 2.25  # it makes a 2 x 2 tile with 16 multiplications instead of 36
_TF32_PRODUCTS = 3  # that memory-efficient attention adds up, to keep float32's precision


def kernel_ns(work: KernelWork, device: DeviceModel, engine: str, precision: str) -> float:
    """`precision` is the work's dtype, or "tf32" where that stands in for float32."""
    if engine == "ai_cpu":
        return device.ai_cpu_launch_ns + work.bytes / max(1, device.ai_cpu_gb_per_s)
    if engine == "dsa" and device.dsa_numbers_per_ns:
        return device.launch_ns + work.numbers / device.dsa_numbers_per_ns
    if work.product is None:
        bounds = _streaming(work, device)
    else:
        formula = {"attention": _attention, "convolution": _convolution}.get(work.kind, _matmul)
        bounds = formula(work, work.product, device, precision)
    fixed_ns = device.launch_ns if work.product is None else device.matrix_launch_ns
    roof_ns: float = sum(ns**_ROOF_SHARPNESS for ns in bounds[1:]) ** (1 / _ROOF_SHARPNESS)
    return fixed_ns + (bounds.phases - 1) * device.phase_share * device.launch_ns + roof_ns


def transfer_ns(direction: str, size: int, device: DeviceModel, *, pageable: bool = False) -> float:
    if direction in ("fill", "device_to_device"):
        return device.launch_ns + _traffic_ns(size if direction == "fill" else 2 * size, device)
    if direction == "peer_to_peer":
        return device.launch_ns + size / (device.link_gb_per_s * device.link_efficiency)
    rate = device.host_gb_per_s * device.host_efficiency
    return device.transfer_ns + size / (min(rate, device.pageable_gb_per_s) if pageable else rate)


def collective_ns(kind: str, size: int, ranks: int, device: DeviceModel, hosts: int | None = None) -> float:
    """From the arrival of the last rank. Unless `hosts` says otherwise, the ranks fill one host after another."""
    hosts = hosts or math.ceil(ranks / device.devices_per_host)
    local = max(1, ranks / hosts)
    carried = size * COLLECTIVES[kind](ranks) if ranks > 1 else 0
    link_ns = carried / device.link_gb_per_s if local > 1 else 0
    # A host's devices each take a share of a ring's traffic out of it. Messages for one rank cannot be shared.
    leaving = {"all_to_all": size * (hosts - 1) / hosts, "send": size, "recv": size}.get(kind, carried / local)
    network_ns = leaving / device.network_gb_per_s if hosts > 1 else 0
    latency_ns = device.link_hop_ns * math.log2(local) + device.network_hop_ns * math.log2(hosts)
    return device.collective_ns + latency_ns + max(link_ns, network_ns) / device.link_efficiency


def _traffic_ns(size: int, device: DeviceModel) -> float:
    speedup = device.cache_speedup if size <= device.cache_mib << 20 else 1
    return size / (device.memory_gb_per_s * device.memory_efficiency * speedup)


class _Bounds(NamedTuple):
    phases: float
    arithmetic_ns: float
    traffic_ns: float
    latency_ns: float = 0


def _streaming(work: KernelWork, device: DeviceModel) -> _Bounds:
    busy = min(1, (work.most_cores or device.cores) / device.cores)
    flops = work.flops + device.indexing_flops * work.indexed
    arithmetic_ns = flops / (device.peak_tflops(work.dtype, matrix=False) * 1e3 * busy)
    latency_ns = work.round_trips * device.round_trip_share * device.launch_ns
    return _Bounds(work.phases, arithmetic_ns, _traffic_ns(work.bytes, device), latency_ns)


def _tiled(work: KernelWork, device: DeviceModel, tflops: float) -> _Bounds:
    bandwidth = device.memory_gb_per_s * device.memory_efficiency * device.tile_load_efficiency
    return _Bounds(work.phases, work.flops / (tflops * 1e3), work.bytes / bandwidth)


def _on_matrix_units(device: DeviceModel, precision: str) -> bool:
    """GeForce cards multiply TF32 on theirs, though no faster than float32 without them."""
    is_narrow = precision in ("tf32", "float16", "bfloat16") and precision in device.tflops
    return (is_narrow and device.vendor == "nvidia") or device.peak_tflops(precision) > device.tflops["vector"]


def _matmul(work: KernelWork, product: Product, device: DeviceModel, precision: str) -> _Bounds:
    peak = device.peak_tflops(precision) * _tile_occupancy(work, product, device, precision)
    if not _on_matrix_units(device, precision):
        return _tiled(work, device, peak * device.float32_efficiency)
    bounds = _tiled(work, device, peak * device.matrix_efficiency)
    narrowness = _VECTOR_BYTES / math.gcd(_VECTOR_BYTES, *(n * dtype_bytes(work.dtype) for n in product[2:]))
    loading = _loading_cubes(product, device.cores) if device.vendor == "huawei" else 1
    return _Bounds(work.phases, bounds.arithmetic_ns * narrowness**0.5, bounds.traffic_ns * narrowness**0.4 / loading)


def _convolution(work: KernelWork, product: Product, device: DeviceModel, precision: str) -> _Bounds:
    """The matrix units want channels last and in whole groups, so the library changes the layout before and after."""
    peak = device.peak_tflops(precision) * _tile_occupancy(work, product, device, precision)
    if not _on_matrix_units(device, precision):
        saving = _WINOGRAD_SAVING if work.variant == "winograd" else 1
        bounds = _tiled(work, device, peak * saving * device.float32_efficiency * device.plain_convolution_speed)
        return bounds._replace(phases=work.phases * device.convolution_phases / 2)
    bounds = _tiled(work, device, peak * device.convolution_efficiency)
    if not work.channels:  # a task whose changes of layout are tasks of their own
        return bounds
    padding = max(1, _CHANNELS_AT_ONCE / work.channels)
    slowdown = device.thin_convolution_slowdown if padding > 1 and dtype_bytes(work.dtype) == 2 else 1
    # Ordinary cores need no padding, and the library would choose them.
    plain_ns = work.flops / (device.tflops["vector"] * 1e3 * device.float32_efficiency / 2)
    arithmetic_ns = min(bounds.arithmetic_ns * padding * slowdown, max(plain_ns, bounds.arithmetic_ns))
    is_pointwise = product.k == work.channels  # an ordinary product in either layout
    if is_pointwise:
        return _Bounds(work.phases * device.convolution_phases / 2, arithmetic_ns, bounds.traffic_ns)
    return _Bounds(work.phases * device.convolution_phases, arithmetic_ns, 2 * bounds.traffic_ns)


def _attention(work: KernelWork, product: Product, device: DeviceModel, precision: str) -> _Bounds:
    peak = device.peak_tflops(work.dtype) * device.attention_efficiency
    if device.vendor == "nvidia" and work.dtype == "float32" and "tf32" in device.tflops:
        peak = device.tflops["tf32"] / _TF32_PRODUCTS * device.attention_efficiency
    elif work.variant == "efficient":
        peak *= device.efficient_attention_speed
    elif work.variant == "cudnn":
        peak *= device.cudnn_attention_speed
    return _tiled(work, device, peak * _attention_occupancy(product, device))


class _Tiling(NamedTuple):
    """The kernels that a library has."""

    shortest_side: int
    most_splits: int  # of the inner axis
    full_side: int  # smaller tiles load more for each FLOP than a core can
    startup_depth: int


def _tile_occupancy(work: KernelWork, product: Product, device: DeviceModel, precision: str) -> float:
    width = 4 if precision == "tf32" else dtype_bytes(precision)
    is_fast = device.peak_tflops(precision) / device.cores * width > 4
    tiling = _Tiling(16, 64, _FULL_TILE if is_fast else _FULL_TILE // 2, device.tile_startup_depth)
    if not _on_matrix_units(device, precision):
        tiling = tiling._replace(shortest_side=32, full_side=_FULL_TILE * 3 // 4)
    if work.channels:
        tiling = tiling._replace(shortest_side=32, most_splits=1)
    return _best_occupancy(product, device.cores, tiling)


@functools.lru_cache(1 << 14)
def _best_occupancy(product: Product, cores: int, tiling: _Tiling) -> float:
    """The share of the cores' time that is useful, under the best tiling: tiles run in waves, and edges are padded."""
    batch, m, n, k = map(float, product)
    sides = _POWERS[(tiling.shortest_side <= _POWERS)]
    rows, columns, splits = np.ix_(sides, sides, _POWERS[tiling.most_splits >= _POWERS])
    tiles = batch * np.ceil(m / rows) * np.ceil(n / columns) * splits
    area = np.maximum(rows * columns, (rows + columns) * tiling.full_side / 2)
    depth = np.ceil(k / splits) + tiling.startup_depth * np.where(splits > 1, 4, 1)  # split sums must be added up
    return max(1, batch * m * n * k) / (cores * max(1, float((np.ceil(tiles / cores) * area * depth).min())))


def _loading_cubes(product: Product, cores: int) -> float:
    """The share of an Ascend's few cores that load at a time: each takes whole tiles, with all of the inner axis."""
    tiles = max(1, product.batch * math.ceil(product.m / _FULL_TILE) * math.ceil(product.n / (2 * _FULL_TILE)))
    return max(0.5, tiles / (cores * math.ceil(tiles / cores)))


def _attention_occupancy(product: Product, device: DeviceModel) -> float:
    """A core takes a block of one head's queries through all the keys. Few queries share the keys out instead."""
    heads, queries, keys, _ = (max(1, size) for size in product)
    rows = _FULL_TILE if queries > _FULL_TILE // 2 else _FULL_TILE // 4
    blocks = heads * math.ceil(queries / rows)
    slots = max(blocks, device.cores) if rows == _FULL_TILE else blocks
    return heads * queries * keys / (slots * rows * (keys + device.attention_startup_keys))
