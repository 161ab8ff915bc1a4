"""The work of PyTorch's ops that multiply matrices: products, convolutions, attention and recurrent layers."""

from __future__ import annotations

from optap.collectors.simulator.model.work import MASKED_KEYS, KernelWork, Product, counted
from optap.frameworks.costs import Cost
from optap.frameworks.tensors import OpArguments, total_bytes

_NARROWEST_DENSE = 3  # a convolution with groups of fewer channels cannot use the matrix units
_WINOGRAD_CHANNELS = 64  # with fewer, its transforms cost what it saves
_PHASES_PER_TIME_STEP = 4  # a small product, which lasts about three, and the gates


def matmul(cost: Cost, name: str, arguments: OpArguments) -> KernelWork:
    at = int("add" in name)
    (m, k), right = (1, *arguments[at].shape)[-2:], arguments[at + 1].shape
    work = counted(cost, arguments)
    if len(right) < 2 or 1 in (m, right[-1]):  # by a vector
        return work._replace(phases=2)
    return work._replace(product=Product(cost.flops // max(1, 2 * m * right[-1] * k), m, right[-1], k))


def grouped_matmul(arguments: OpArguments) -> KernelWork:
    """The rows, or for a weight's gradient the inner axis, are taken to be shared evenly among the groups."""
    left, right = arguments[0], arguments[1]
    (m, k), n = left.shape[-2:], right.shape[-1]
    groups = right.shape[0] if len(right.shape) == 3 else arguments[2].elements
    if len(right.shape) == 2:
        product = Product(groups, m, n, max(1, k // groups))
    else:
        product = Product(groups, m if len(left.shape) == 3 else max(1, m // groups), n, k)
    output = groups * product.m * n * left.bytes // left.elements
    return KernelWork("matmul", left.dtype, 2 * left.elements * n, left.bytes + right.bytes + output, output, product)


def convolution(cost: Cost, name: str, arguments: OpArguments) -> KernelWork:
    """As a matrix product. Backward is one for the image's gradient and one for the weight's."""
    backward = name.endswith("backward")
    weight, stride, groups = arguments[1 + backward], arguments.values[3 + backward], arguments.values[8 + backward]
    work = counted(cost, arguments)._replace(phases=1 + backward)
    if backward:
        work = work._replace(allocates=arguments[1].bytes + weight.bytes)
    if groups > 1 and weight.shape[1] < _NARROWEST_DENSE:
        return work._replace(indexed=cost.flops // 16)
    n, k = weight.shape[0] // groups, weight.elements // weight.shape[0]
    product = Product(groups, cost.flops // (2 * weight.elements), n, k)
    suits_winograd = list(weight.shape[2:]) == [3, 3] and set(stride) == {1} and weight.shape[1] >= _WINOGRAD_CHANNELS
    return work._replace(product=product, channels=weight.shape[1], variant="winograd" if suits_winograd else "")


def attention(cost: Cost, name: str, arguments: OpArguments) -> KernelWork:
    backward, axis = name.endswith("backward"), -2 if name.startswith("_scaled") else -3
    query, key = arguments[backward], arguments[backward + 1]
    queries, depth = query.shape[axis], query.shape[-1]
    heads = query.elements // (queries * depth)
    per_key = query.elements * (10 if backward else 4)
    keys = min(key.shape[axis], cost.flops // per_key + MASKED_KEYS)  # that an average query meets
    padded = -(-depth // 32) * 32
    return KernelWork(
        cost.kind,
        cost.dtype,
        per_key * keys * padded // depth,
        cost.bytes,
        query.bytes + 2 * key.bytes * backward,
        Product(heads, queries, keys, padded),
        phases=3 if backward else 1,
        variant=next((variant for variant in ("efficient", "cudnn") if variant in name), ""),
    )


def recurrent_layer(arguments: OpArguments, products: int = 1) -> KernelWork:
    """One layer, whose time steps follow each other."""
    (length, batch, _), weights = arguments[0].shape, [arguments[1], arguments[2]]
    flops = 2 * products * length * batch * sum(weight.elements for weight in weights)
    work = KernelWork("matmul", weights[0].dtype, flops, products * (total_bytes(weights) + 2 * arguments[0].bytes))
    return work._replace(product=Product(1, batch, *weights[1].shape), phases=2 * products * length)


def recurrent_network(arguments: OpArguments, state_at: int, products: int = 1) -> KernelWork:
    """All layers and directions in one call, as cuDNN and MIOpen take them."""
    sequence, (layers, batch, width) = arguments[0], arguments[state_at].shape
    weights = arguments.tensors_at(1) or [arguments[3]]
    parameters, tokens = sum(weight.elements for weight in weights), sequence.elements // sequence.shape[-1]
    states = tokens * layers * width * sequence.bytes // sequence.elements
    return KernelWork(
        "matmul",
        sequence.dtype,
        2 * products * tokens * parameters,
        products * (total_bytes(weights) + sequence.bytes + 8 * states),
        states // layers,
        Product(layers, batch, parameters // (layers * width), width),
        phases=_PHASES_PER_TIME_STEP * layers * tokens // batch,
        variant="cudnn",
    )
