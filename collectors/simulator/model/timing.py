"""How long work takes on a device: a roofline with a fixed cost per launch, and an efficiency that follows from size.

Whatever was measured or fitted is a figure of the device, in the catalog.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from optap.collectors.simulator.model.work import COLLECTIVES, KernelWork, Product
from optap.frameworks.tensors import dtype_bytes
from optap.hardware.catalog import DeviceModel

_ROOF_SHARPNESS = 3  # arithmetic and traffic overlap, but not perfectly where they are about equal

_FULL_TILE = 128  # smaller tiles of the output load more per FLOP than a core can
_TILE_ROWS, _TILE_COLUMNS, _SPLITS = np.meshgrid(*[[16, 32, 64, 128, 256]] * 2, [1, 2, 4, 8, 16, 32, 64])
_VECTOR_BYTES = 16  # rows that are not a multiple of this are loaded with narrower loads

_AI_CPU_GB_PER_S = 8


def kernel_ns(work: KernelWork, device: DeviceModel, engine: str, precision: str) -> float:
    """`precision` is the work's dtype, or "tf32" where that stands in for float32."""
    if engine == "ai_cpu":
        return device.ai_cpu_launch_ns + work.bytes / _AI_CPU_GB_PER_S
    if engine == "dsa" and device.dsa_numbers_per_ns:
        return device.launch_ns + work.numbers / device.dsa_numbers_per_ns
    phases = work.phases
    if work.product is None:
        traffic_ns = _traffic_ns(work.bytes, device)
        flops = work.flops + (0 if device.vendor == "huawei" else device.indexing_flops * work.indexed)
        busy = min(1, (work.most_cores or device.cores) / device.cores)
        fixed_ns, arithmetic_ns = device.launch_ns, flops / (device.peak_tflops(work.dtype, matrix=False) * 1e3 * busy)
    else:
        traffic_ns = work.bytes / (device.memory_gb_per_s * device.memory_efficiency * device.tile_load_efficiency)
        fixed_ns, arithmetic_ns = device.matrix_launch_ns, _matrix_ns(work, work.product, device, precision)
        if work.kind == "matmul":
            narrowness = _VECTOR_BYTES / math.gcd(
                _VECTOR_BYTES, *(n * dtype_bytes(work.dtype) for n in work.product[2:])
            )
            arithmetic_ns, traffic_ns = arithmetic_ns * narrowness**0.5, traffic_ns * narrowness**0.4
            if device.vendor == "huawei":
                traffic_ns /= _loading_cubes(work.product, device.cores)
        elif work.kind == "convolution" and device.vendor != "huawei":
            phases *= device.convolution_phases
            if work.thin and dtype_bytes(work.dtype) == 2:
                arithmetic_ns *= device.thin_convolution_slowdown
    roof_ns: float = (arithmetic_ns**_ROOF_SHARPNESS + traffic_ns**_ROOF_SHARPNESS) ** (1 / _ROOF_SHARPNESS)
    return fixed_ns + (phases - 1) * device.phase_share * device.launch_ns + roof_ns


def transfer_ns(direction: str, size: int, device: DeviceModel, *, pageable: bool = False) -> float:
    if direction in ("fill", "device_to_device"):
        return device.launch_ns + _traffic_ns(size if direction == "fill" else 2 * size, device)
    rate = device.link_gb_per_s if direction == "peer_to_peer" else device.host_gb_per_s
    return device.launch_ns + size / (
        device.link_efficiency * (min(rate, device.pageable_gb_per_s) if pageable else rate)
    )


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


def _matrix_ns(work: KernelWork, product: Product, device: DeviceModel, precision: str) -> float:
    if work.kind == "attention":
        efficiency, occupied = device.attention_efficiency, _attention_occupancy(product, device)
    else:
        efficiency = device.matrix_efficiency if work.kind == "matmul" else device.convolution_efficiency
        if work.kind == "matmul" and device.peak_tflops(precision) == device.peak_tflops("float32"):
            efficiency = device.float32_efficiency
        occupied = _matmul_occupancy(product, device.cores, device.tile_startup_depth)
    return work.flops / (device.peak_tflops(precision) * 1e3 * efficiency * occupied)


@functools.lru_cache(4096)
def _matmul_occupancy(product: Product, cores: int, startup_depth: int) -> float:
    """The share of the cores' time that is useful, under the best tiling: tiles run in waves, and edges are padded."""
    batch, m, n, k = map(float, product)
    tiles = batch * np.ceil(m / _TILE_ROWS) * np.ceil(n / _TILE_COLUMNS) * _SPLITS
    area = np.maximum(_TILE_ROWS * _TILE_COLUMNS, (_TILE_ROWS + _TILE_COLUMNS) * _FULL_TILE / 2)
    depth = np.ceil(k / _SPLITS) + startup_depth * np.where(_SPLITS > 1, 4, 1)  # split sums must be added up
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
