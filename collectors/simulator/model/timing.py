"""How long work takes on a device: a roofline with a fixed cost per launch, and an efficiency that follows from size.

The constants here are the same for every device, or for all that use one library. What else differs is in the catalog.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from optap.collectors.simulator.model.work import COLLECTIVES, KernelWork, Product
from optap.frameworks.tensors import dtype_bytes
from optap.hardware.catalog import DeviceModel

_ROOF_SHARPNESS = 3  # arithmetic and traffic overlap, but not perfectly where they are about equal
_CACHE_SPEEDUP = 1.5  # for a kernel whose tensors all fit in the last cache, where some will already be
_PHASE_SHARE = 0.6  # of launch_ns, for each phase after the first
_INDEXING_FLOPS = 190  # a GPU's divisions and multiplications to find one strided or broadcast element

_TILED_LOADS = 0.8  # of the streaming bandwidth; weights are seldom in the cache
_FULL_TILE = 128  # smaller tiles of the output load more per FLOP than a core can
_TILE_ROWS, _TILE_COLUMNS, _SPLITS = np.meshgrid(*[[16, 32, 64, 128, 256]] * 2, [1, 2, 4, 8, 16, 32, 64])
_FILLING_DEPTH = 48  # filling and draining a tile's pipeline takes as long as this much more of the inner axis
_VECTOR_BYTES = 16  # rows that are not a multiple of this are loaded with narrower loads
_CUDNN_THIN = 5  # its fast 16-bit kernels need whole loads of channels, and the others are so much slower
_MIOPEN_PHASES = 2  # it clears and casts its outputs besides changing their layout, each with a kernel of its own

_AI_CPU_GB_PER_S = 8
_PAGEABLE_GB_PER_S = 15  # one host thread copies such memory through a pinned buffer
_LINK_EFFICIENCY = 0.8
_COLLECTIVE_NS, _HOP_NS = 6000, 2000


def kernel_ns(work: KernelWork, device: DeviceModel, engine: str, precision: str) -> float:
    """`precision` is the work's dtype, or "tf32" where that stands in for float32."""
    if engine == "ai_cpu":
        return device.ai_cpu_launch_ns + work.bytes / _AI_CPU_GB_PER_S
    if engine == "dsa" and device.dsa_numbers_per_ns:
        return device.launch_ns + work.numbers / device.dsa_numbers_per_ns
    phases = work.phases
    if work.product is None:
        traffic_ns = _traffic_ns(work.bytes, device)
        flops = work.flops + (0 if device.vendor == "huawei" else _INDEXING_FLOPS * work.indexed)
        busy = min(1, (work.most_cores or device.cores) / device.cores)
        fixed_ns, arithmetic_ns = device.launch_ns, flops / (device.peak_tflops(work.dtype, matrix=False) * 1e3 * busy)
    else:
        traffic_ns = work.bytes / (device.memory_gb_per_s * device.memory_efficiency * _TILED_LOADS)
        fixed_ns, arithmetic_ns = device.matrix_launch_ns, _matrix_ns(work, work.product, device, precision)
        if work.kind == "matmul":
            narrowness = _VECTOR_BYTES / math.gcd(
                _VECTOR_BYTES, *(n * dtype_bytes(work.dtype) for n in work.product[2:])
            )
            arithmetic_ns, traffic_ns = arithmetic_ns * narrowness**0.5, traffic_ns * narrowness**0.4
            if device.vendor == "huawei":
                traffic_ns /= _loading_cubes(work.product, device.cores)
        elif work.kind == "convolution" and device.vendor == "amd":
            phases *= _MIOPEN_PHASES
        elif work.thin and device.vendor == "nvidia" and dtype_bytes(work.dtype) == 2:
            arithmetic_ns *= _CUDNN_THIN
    roof_ns: float = (arithmetic_ns**_ROOF_SHARPNESS + traffic_ns**_ROOF_SHARPNESS) ** (1 / _ROOF_SHARPNESS)
    return fixed_ns + (phases - 1) * _PHASE_SHARE * device.launch_ns + roof_ns


def transfer_ns(direction: str, size: int, device: DeviceModel, *, pageable: bool = False) -> float:
    if direction in ("fill", "device_to_device"):
        return device.launch_ns + _traffic_ns(size if direction == "fill" else 2 * size, device)
    rate = device.link_gb_per_s if direction == "peer_to_peer" else device.host_gb_per_s
    return device.launch_ns + size / (_LINK_EFFICIENCY * (min(rate, _PAGEABLE_GB_PER_S) if pageable else rate))


def collective_ns(kind: str, size: int, ranks: int, device: DeviceModel) -> float:
    """From the arrival of the last rank."""
    carried = size * COLLECTIVES[kind](ranks) if ranks > 1 else 0
    return _COLLECTIVE_NS + _HOP_NS * math.log2(ranks) + carried / (device.link_gb_per_s * _LINK_EFFICIENCY)


def _traffic_ns(size: int, device: DeviceModel) -> float:
    speedup = _CACHE_SPEEDUP if size <= device.cache_mib << 20 else 1
    return size / (device.memory_gb_per_s * device.memory_efficiency * speedup)


def _matrix_ns(work: KernelWork, product: Product, device: DeviceModel, precision: str) -> float:
    if work.kind == "attention":
        efficiency, occupied = device.attention_efficiency, _attention_occupancy(product, device)
    else:
        efficiency = device.matrix_efficiency if work.kind == "matmul" else device.convolution_efficiency
        occupied = _matmul_occupancy(product, device.cores)
    return work.flops / (device.peak_tflops(precision) * 1e3 * efficiency * occupied)


@functools.lru_cache(4096)
def _matmul_occupancy(product: Product, cores: int) -> float:
    """The share of the cores' time that is useful, under the best tiling: tiles run in waves, and edges are padded."""
    batch, m, n, k = map(float, product)
    tiles = batch * np.ceil(m / _TILE_ROWS) * np.ceil(n / _TILE_COLUMNS) * _SPLITS
    area = np.maximum(_TILE_ROWS * _TILE_COLUMNS, (_TILE_ROWS + _TILE_COLUMNS) * _FULL_TILE / 2)
    depth = np.ceil(k / _SPLITS) + _FILLING_DEPTH * np.where(_SPLITS > 1, 4, 1)  # split sums must be added up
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
