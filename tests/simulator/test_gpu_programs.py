"""Unmodified GPU scripts on PyTorch's CPU build."""

import json
import os
import sys

import pytest

from optap import load
from support import ROOT, cli, profile, python_script

pytestmark = pytest.mark.slow

H100 = ["--simulate", "H100"]
WORKLOAD = [sys.executable, ROOT / "benchmarks/simulated_workload.py"]

LOOP = """
    import copy, io, torch
    from unittest import TestCase
    from torch import nn
    from torch.nn import functional
    from torch.testing import assert_close

    torch.set_num_threads(1)
    assert torch.cuda.is_available() and torch.accelerator.current_accelerator().type == "cuda"
    assert torch.cuda.device_count() == 1 and torch.cuda.get_device_capability() == (9, 0)
    assert torch.cuda.get_device_properties(0).total_memory == torch.cuda.mem_get_info()[1] == 80 << 30
    block = torch.empty(1000, dtype=torch.uint8, device="cuda")
    assert block.is_cuda and str(block.device) == "cuda:0" and torch.cuda.memory_allocated() == 1024

    model = nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for batch in torch.utils.data.DataLoader(torch.randint(32, (12, 7)), 4, pin_memory=True):
        batch.float().cos()  # on the host
        batch = batch.cuda(non_blocking=True)
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        block.neg()
    square = torch.ones(1024, 1024, device="cuda")
    for allowed in (False, True):
        torch.backends.cuda.matmul.allow_tf32 = allowed
        square @ square

    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.rand(4, device="cuda") for _ in range(2))
    torch.cuda.set_rng_state(state)
    assert torch.rand(4, device="cuda").equal(first) and not first.equal(second)
    assert torch.get_rng_state().equal(host_state)

    torch.save(first, file := io.BytesIO())
    for place, expected in ((None, "cuda:0"), ("cpu", "cpu"), ("cuda", "cuda:0")):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert str(loaded.device) == expected and loaded.tolist() == first.tolist()

    # Ops that only a GPU has compute what the CPU's own do.
    class Attention(nn.Module):
        def forward(self, x):
            return functional.scaled_dot_product_attention(x, x.sin(), x.tanh(), is_causal=True)

    cases = [(nn.LSTM(8, 4, 2, bidirectional=True), 3), (nn.GRU(8, 4), 3), (nn.LSTMCell(8, 4), 2)]
    halves = torch.randn(3, 5, dtype=torch.half, device="cuda", requires_grad=True)
    halves.softmax(1, dtype=torch.float)[:, 0].sum().backward()
    assert halves.grad.dtype == torch.half and halves.grad[:, 0].min() > 0
    here, there, labels = torch.ones(3, 5), torch.ones(3, 5, device="cuda"), torch.arange(3)
    for mix in (
        lambda: here + there,
        lambda: torch.cat([here, there]),
        lambda: functional.cross_entropy(there, labels),
        lambda: functional.mse_loss(there, here),
        lambda: nn.LayerNorm(5)(there),
        lambda: here[labels.cuda()],
    ):
        TestCase().assertRaisesRegex(RuntimeError, "same device", mix)
    TestCase().assertRaisesRegex(NotImplementedError, "optap cannot simulate sparse", here.to_sparse().cuda)
    assert there[labels].equal(there * torch.tensor(1))

    old = torch.cuda.FloatTensor([1, 2])
    assert old.is_cuda and isinstance(old, torch.cuda.FloatTensor) and torch.cuda.LongTensor(2, 3).shape == (2, 3)
    assert here.type(torch.cuda.HalfTensor).type() == "torch.cuda.HalfTensor" and torch.backends.cudnn.version() > 9000
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    assert torch.ones(1).is_cuda
    torch.set_default_tensor_type(torch.FloatTensor)

    graphed = nn.Linear(5, 2).cuda()
    eager = copy.deepcopy(graphed)

    def descend(layer):
        loss = layer(there).tan().sum()
        loss.backward()
        with torch.no_grad():
            layer.weight -= layer.weight.grad / 1000
        return loss

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = descend(graphed)
    for _ in range(2):
        there.mul_(0.5)
        graph.replay()
        eager.zero_grad()
        assert_close([loss, graphed.weight, graphed.bias.grad], [descend(eager), eager.weight, eager.bias.grad])
    for layer, rank in [*cases, (nn.GRUCell(8, 4), 2), (Attention(), 4), (nn.RMSNorm(8), 2), (nn.Conv1d(3, 2, 3), 3)]:
        found, x = [], torch.randn((2, 2, 3, 8)[-rank:], requires_grad=True)
        for placed, given in ((layer, x), (copy.deepcopy(layer).cuda(), x.cuda())):
            y = placed(given)
            y = y[0] if isinstance(y, tuple) else y
            found.append([y, *torch.autograd.grad(y.square().sum(), [x, *placed.parameters()])])
        assert_close(*found, check_device=False, atol=1e-4, rtol=1e-4)
"""


def launched(session, op):
    return session.kernels[session.kernels["op_name"] == op]


def test_a_cuda_loop_launches_what_a_gpu_would(tmp_path):
    session = profile(tmp_path, python_script(tmp_path, LOOP), flags=H100).session
    launches = session.kernels["op_name"].value_counts()
    assert launches["aten::_scaled_dot_product_flash_attention_backward"] == 3
    assert launches["aten::_scaled_dot_product_efficient_attention"] == 1
    assert launches["aten::native_dropout"] == 9 and launches["aten::_amp_foreach_non_finite_check_and_unscale_"] == 3
    assert "aten::_foreach_addcdiv_" in launches and "aten::addcdiv_" not in launches
    assert launches["aten::cos"] == 1  # the gradient of the sine, and none of the host's
    assert not {"aten::view", "aten::empty", "aten::bernoulli_", "aten::linear"} & set(launches.index)
    assert set(launched(session, "aten::neg")["stream"]) != {0} == set(launched(session, "aten::addmm")["stream"])
    squares = session.ops[session.ops["input_shapes"] == "[[1024, 1024], [1024, 1024]]"]["id"]
    full, tf32 = session.kernels[session.kernels["op"].isin(squares)].sort_values("start_ns")["duration_ns"]
    assert full > 2 * tf32
    assert {"stream_wait", "event", "stream"} <= set(session.syncs["kind"])
    pinned = session.transfers.query("host_memory == 'pinned' and direction == 'host_to_device'")
    assert list(pinned["bytes"]) == [4 * 7 * 8] * 3
    assert launches["aten::tan"] == 4  # none in the capture
    assert list(session.ops.query("name == 'cudaGraphLaunch'")["duration_ns"]) == [pytest.approx(22_000, rel=0.1)] * 2


def test_a_compiled_region_is_fused_and_computes_the_same(tmp_path):
    source = """
        import torch

        def function(x, weight):
            return ((x @ weight).sin() * 2 + 1).t().contiguous().view(-1).relu().sum()

        x, weight = (torch.randn(256, 256, device="cuda", requires_grad=True) for _ in range(2))
        loss = torch.compile(function, mode="reduce-overhead")(x, weight)
        gradient, = torch.autograd.grad(loss, weight)
        x, weight = x.cpu(), weight.cpu()
        torch.testing.assert_close(gradient.cpu(), torch.autograd.grad(function(x, weight), weight)[0])
    """
    session = profile(tmp_path, python_script(tmp_path, source), flags=H100).session
    kernels = session.kernels.sort_values("start_ns")
    assert list(kernels["name"].str.startswith("triton_fused")).count(True) == 2
    assert len(launched(session, "aten::mm")) == 3 and launched(session, "aten::sin").empty
    assert (session.ops["name"] == "cudaGraphLaunch").sum() == 2  # forward and backward


def test_a_loop_with_no_optimizer_has_a_step_for_each_backward_pass(tmp_path):
    source = """
        import torch

        weight = torch.ones(16384, 16384, device="cuda", requires_grad=True)
        for _ in range(5):
            (weight @ weight).sum().backward()
    """
    session = profile(tmp_path, python_script(tmp_path, source), flags=[*H100, "--no-compute"]).session
    with pytest.warns(Warning, match="from one backward pass to the next"):
        prediction = session.prediction()
    assert prediction["step_ns"].item() == pytest.approx(session.kernels["duration_ns"].sum() / 5, rel=0.05)


def test_a_program_that_fails_before_a_step_is_not_said_to_fit(tmp_path):
    script = python_script(tmp_path, "import torch; torch.ones(1, device='cuda').numpy()")
    done = cli("run", *H100, "-o", tmp_path / "session", "--", *script)
    assert done.returncode == 1 and "can't convert cuda:0 device type tensor to numpy" in done.stderr
    with pytest.warns(Warning, match="the step is unknown"):
        assert load(tmp_path / "session").prediction()["fits"].isna().all()


RANKS = """
    import os, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    dist.device_mesh.init_device_mesh("cuda", (2, 1))
    assert dist.get_backend() == "nccl"
    batches = torch.arange(24.0).view(2, 3, 4).cos()

    def train(wrap, norm, batch, whole):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Linear(4, 6), norm(6), nn.Linear(6, 2)).to(batch.device))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(batch).square().mean().backward()
        optimizer.step()
        return model.eval()(whole.to(batch.device)).cpu()

    whole = batches.flatten(0, 1)
    expected = train(lambda model: model, nn.BatchNorm1d, whole, whole)
    for wrap in (nn.parallel.DistributedDataParallel, fully_shard, FullyShardedDataParallel):
        torch.testing.assert_close(train(wrap, nn.SyncBatchNorm, batches[rank].cuda(), whole), expected)
    dist.barrier()
    dist.destroy_process_group()
"""


def test_two_ranks_train_over_nccl_as_one_process_does(tmp_path):
    _, script = python_script(tmp_path, RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    session = profile(tmp_path, [*torchrun, script], flags=H100).session
    collectives = session.kernels.query("communication")
    assert set(collectives["timing"]) == {"simulated"} and set(collectives["rank_id"]) == {0, 1}
    assert {"c10d::allreduce_", "c10d::_allgather_base_", "c10d::_reduce_scatter_base_"} <= set(collectives["op_name"])


TRAINER = """
    from safetensors.numpy import save_file
    import numpy, torch, torch.distributed.checkpoint as distributed
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    sizes = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1))
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (32, 16))]
    every = {"save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "load_best_model_at_end": True}
    arguments = TrainingArguments("out", max_steps=4, bf16=True, save_total_limit=1, logging_steps=1, **every)
    Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:8]).train()

    weight = model.lm_head.weight.detach()
    torch.save(weight.cpu() * 2, "out/weight")
    assert torch.load("out/weight").shape == weight.shape
    numpy.save("out/weight.npy", weight.cpu().numpy())
    save_file({"weight": weight.cpu().numpy()}, "out/weight")
    distributed.save({"weight": weight}, checkpoint_id="out/shards")
    with open("out/opened", "wb") as file:
        torch.save(weight, file)
    assert torch.load("out/opened").shape == weight.shape
    weight.nonzero()

    print(weight)
    assert weight.isfinite().all() and not weight.isnan().any()
    torch.distributions.Categorical(weight.softmax(1)).sample()
    images = torch.ones(2, 3, 8, 8, device="cuda").to(memory_format=torch.channels_last)
    assert torch.nn.Conv2d(3, 4, 3).cuda()(images).is_contiguous(memory_format=torch.channels_last)
    output, (state, cell) = torch.nn.LSTM(64, 8, 2, bidirectional=True, proj_size=4).cuda()(weight)
    assert (output.shape, state.shape, cell.shape) == ((1000, 8), (4, 4), (4, 8))
    output.sum().backward()
"""


def test_a_trainer_without_compute_says_so_and_spares_the_checkpoints(tmp_path):
    names = ["checkpoint-1/model.safetensors", "checkpoint-2/model.safetensors", "checkpoint-2/optimizer.pt"]
    names += ["checkpoint-2/config.json", "weight", "weight.npy", "shards/.metadata", "shards/__0_0.distcp"]
    for name in names:
        (file := tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("precious")
        os.utime(file, (1e9, 1e9))
    done = profile(tmp_path, python_script(tmp_path, TRAINER), flags=[*H100, "--no-compute"], cwd=tmp_path)
    assert [(tmp_path / "out" / name).read_bytes() for name in names] == [b"precious"] * len(names)
    assert {path.name for path in tmp_path.glob("out/*")} == {name.partition("/")[0] for name in names}
    assert "masked_select" not in done.stderr and len(launched(done.session, "aten::_cudnn_rnn_backward")) == 4
    assert done.stderr.count("are placeholders") == 1 and done.stderr.count("aten::nonzero's result depends") == 1
    assert len(launched(done.session, "aten::_scaled_dot_product_flash_attention_backward")) == 4


def test_peak_memory_is_that_of_the_same_model_really_run(tmp_path):
    (real := tmp_path / "real").mkdir()
    really = profile(real, [*WORKLOAD, "transformer", "cpu"], env={"OMP_NUM_THREADS": "1"}).session.memory_summary()
    simulated = profile(tmp_path, [*WORKLOAD, "transformer"], flags=[*H100, "--no-compute"]).session
    expected = really.query("allocator == 'pytorch'")["peak_bytes"].max()
    assert simulated.prediction()["peak_bytes"].item() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(("ranks", "fits"), [([], [False]), (["--ranks", "8"], [True] * 8)])
def test_llama_8b_needs_eight_h100s_and_little_of_the_host(tmp_path, ranks, fits):
    done = profile(tmp_path, [*WORKLOAD, "llama"], flags=[*H100, "--no-compute", *ranks])
    assert json.loads(done.stdout)["host_bytes"] < 2e9
    # A weight, its gradient and Adam's two averages, in float32.
    prediction = done.session.prediction()
    assert prediction["peak_bytes"].min() > 16 * 8.03e9 / len(prediction)
    assert list(prediction["fits"]) == fits


@pytest.mark.parametrize(("version", "cuda"), [("2.14.0+cu130", "13.0"), ("2.9.1+cpu", None)])
def test_another_build_of_pytorch_is_told_what_to_install(tmp_path, version, cuda):
    source = f"""
        import sys
        from importlib.util import spec_from_file_location, find_spec

        with open(find_spec("torch").origin.replace("__init__", "version")) as real, open("version.py", "w") as other:
            other.write(real.read() + "\\n__version__, cuda = {version!r}, {cuda!r}")

        class OtherVersion:
            def find_spec(name, *_):
                return spec_from_file_location(name, "version.py") if name == "torch.version" else None

        sys.meta_path.insert(0, OtherVersion)
        import torch
        print("ran")
    """
    done = cli("run", *H100, "--no-compute", "--", *python_script(tmp_path, source), cwd=tmp_path)
    assert f"this is {version}" in done.stderr and "uv pip install --torch-backend cpu 'torch>=2.13'" in done.stderr
    assert done.returncode == 1 and "ran" not in done.stdout.split()
