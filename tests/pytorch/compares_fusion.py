"""Compares the lines that optap works out for each C++ kernel with those of the nodes that Inductor scheduled.

The kernels are generated and not built, so a model takes seconds and computes nothing.
"""

import collections
import json

import torch
from torch._inductor import config, utils
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.virtualized import V

from optap.collectors.hijack.pytorch.compiled.fusion import _VIEWS, _op_name, fused_nodes
from optap.collectors.hijack.pytorch.compiled.places import parse_stack

config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
config.cpp.vec_isa_ok = True
AsyncCompile.cpp_pybinding = lambda *_: lambda *_: None
scheduled, comments, compared = collections.defaultdict(set), {}, []
post_compile = CompiledFxGraph.post_compile


def note_nodes(_scheduling, schedule, kernel):
    comments.setdefault(kernel, utils.get_kernel_metadata(schedule, V.graph.wrapper_code)[1])  # as Triton's have
    for node in utils.aggregate_origins(schedule):
        if node.op == "call_function" and _op_name(str(node.target)) not in _VIEWS and "getitem" not in node.name:
            scheduled[kernel] |= {place.line for place in parse_stack(node.stack_trace or "")[-1:]}


def compare(graph, *arguments):
    source = commented = graph.source_code
    for kernel, comment in comments.items():
        commented = commented.replace(f"\n{kernel} = async_compile", f"\n{comment}\n{kernel} = async_compile")
    found = [fused_nodes(text, graph.inductor_post_grad_graph_str) for text in (source, commented)]
    for kernel in found[0]:
        inferred, listed = (sorted({node.place.line for node in each[kernel] if node.place}) for each in found)
        compared.append({"kernel": kernel, "true": sorted(scheduled[kernel]), "inferred": inferred, "listed": listed})
    scheduled.clear(), comments.clear()
    return post_compile(graph, *arguments)


CppScheduling.codegen_comment, CompiledFxGraph.post_compile = note_nodes, compare


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = torch.nn.LayerNorm(16), torch.nn.Linear(16, 32), torch.nn.Linear(64, 16)

    def forward(self, x):
        h = self.norm(x)
        h = self.up(h)
        gate = h.sigmoid()
        h = torch.cat([h * gate, h.tanh()], -1)
        h = self.down(h)
        return x + h


if __name__ == "__main__":
    model = torch.compile(torch.nn.Sequential(Block(), Block()))
    model(torch.ones(4, 8, 16)).sum().backward()
    with torch.no_grad():
        model(torch.ones(4, 8, 16))
    print(json.dumps(compared))
