"""Runs each case on the NPU and on the CPU, and fails on any difference in its result or its gradients."""

import torch
from torch.nn import functional as F

torch.manual_seed(0)
LABELS = torch.tensor([1, 0, 3, 1])


def labels(like):
    return LABELS.to(like.device)


def train(optimizer, **settings):
    def run(a, b):
        weights = [a.detach().clone().requires_grad_(), b.detach().clone().requires_grad_()]
        stepper = optimizer(weights, lr=0.1, **settings)
        for _ in range(3):
            stepper.zero_grad(set_to_none=False)
            (weights[0] * weights[1]).sum().backward()
            stepper.step()
        return (weights[0] - weights[1]).detach()

    return run


def in_place(a, b):
    x, y = a.detach().clone(), b.detach()
    x.add_(y, alpha=2).sub_(y).mul_(y).div_(y).add_(3).sub_(1, alpha=2).mul_(3).div_(2).pow_(2).sqrt_().rsqrt_()
    x.reciprocal_().log_().exp_().addcmul_(y, y, value=2).addcdiv_(y, y, value=3).lerp_(y, 0.3).tanh_().sigmoid_()
    x[1].fill_(2), x[2].zero_(), x[:, 0].fill_(y[0, 0])
    return x.neg_().add_(0.7).relu_()


def over_lists(a, b):
    xs, ys = [a.detach().clone(), b.detach()[0].clone()], [b.detach(), a.detach()[0]]
    torch._foreach_add_(xs, 2), torch._foreach_sub_(xs, 1), torch._foreach_mul_(xs, 3), torch._foreach_div_(xs, 2)
    torch._foreach_add_(xs, ys, alpha=2), torch._foreach_sub_(xs, ys, alpha=3)
    torch._foreach_addcmul_(xs, ys, ys, 2), torch._foreach_addcdiv_(xs, xs, ys, 3)
    return xs[0] + xs[1]


# Each takes two positive matrices of 4 by 6.
CASES = [
    lambda a, b: (a + b[0]) * (a - b[:, :1]) / b + torch.add(a, b, alpha=3),
    lambda a, b: (2 - a) * 3 + (b + 1) / 2 - 4,
    lambda a, b: -a.sqrt() * b.rsqrt() + a.exp() * b.log() + a**3 + b.reciprocal(),
    lambda a, b: torch.addcmul(a, a, b, value=2) + torch.addcdiv(a, a, b, value=2) + torch.lerp(a, b, 0.25),
    lambda a, b: (a - b).detach().abs(),
    lambda a, b: (a > b).float() + (a < b) * 2 + (a == a) * 4 + (a != b) * 8 + (a > 1) * 16 + (a < 1) * 32,
    *(lambda a, b, f=f: f(a - b) for f in (F.relu, F.gelu, F.silu, torch.tanh, torch.sigmoid)),
    lambda a, b: a @ b.T,
    lambda a, b: torch.addmm(a[0], a.T, b, beta=2, alpha=3),
    lambda a, b: torch.bmm(a.view(2, 2, 6), b.view(2, 6, 2)),
    lambda a, b: a.view(2, 2, 6) @ b.T,
    lambda a, b: (a.detach() @ b.detach()[0]) * (a.detach()[0] @ b.detach().T),
    lambda a, b: a.view(2, 2, 6).sum((0, -1)).mean() * b.T.mean(1, keepdim=True),
    lambda a, b: a.argmax(0) + b.argmax(-1).sum(),
    lambda a, b: a.softmax(0) * b.log_softmax(-1),
    *(lambda a, b, how=how: F.mse_loss(a, b, reduction=how) for how in ("none", "mean", "sum")),
    *(
        lambda a, b, how=how: F.cross_entropy(a, labels(a), b[0].detach(), ignore_index=3, reduction=how)
        for how in ("none", "mean", "sum")
    ),
    lambda a, b: F.layer_norm(a, [6], b[0], b[1]) + F.layer_norm(a.view(2, 2, 6), [2, 6]).view(4, 6),
    lambda a, b: F.embedding(labels(a), a, padding_idx=3),
    lambda a, b: a.T.contiguous()[1:, ::2] + torch.arange(2, 6, 2, device=a.device),
    lambda a, b: a.half() * b.half() + (a.bfloat16() * b.bfloat16()).half(),
    in_place,
    over_lists,
    train(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
    train(torch.optim.Adam),
]
if "950" in torch.npu.get_device_name():  # on the others, torch_npu does not pass the approximation on
    CASES.append(lambda a, b: F.gelu(a - b, approximate="tanh"))


def outcome(case, inputs, device):
    inputs = [each.to(device, copy=True).requires_grad_() for each in inputs]
    result = case(*inputs)
    if result.requires_grad:
        result.backward(torch.linspace(1, 2, result.numel()).view(result.shape).to(result))
    return [None if each is None else each.detach().cpu() for each in (result, *(each.grad for each in inputs))]


for number, case in enumerate(CASES):
    print("case", number, flush=True)
    given = torch.rand(2, 4, 6) + 0.5
    torch.testing.assert_close(outcome(case, given, "npu"), outcome(case, given, "cpu"), rtol=1e-4, atol=1e-5)

for dtype in (torch.float16, torch.bfloat16):  # every value, and the ties and overflows between them
    every = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    values = torch.cat([every, every[1:] / 2 + every[:-1] / 2, every * 1.0001, every * 0.9999])
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(values.npu().to(dtype).float().cpu(), values.to(dtype).float(), **exactly)

large = torch.tensor([[2**62 + 1, 2], [3, 4]])
assert large.npu().T.contiguous().cpu().equal(large.T)

for draw, mean, deviation in (
    (lambda: torch.randn(20000, device="npu"), 0, 1),
    (lambda: torch.rand(20000, device="npu"), 0.5, 12**-0.5),
    (lambda: torch.randint(2, 6, (20000,), device="npu"), 3.5, 1.25**0.5),
):
    torch.manual_seed(1)
    first, second = draw().cpu().float(), draw().cpu().float()
    torch.manual_seed(1)
    assert draw().cpu().float().equal(first) and not first.equal(second)
    assert abs(first.mean() - mean) < 0.04 and abs(first.std() - deviation) < 0.04
print("all agree")
