"""The predicted timeline, on built records: what a program would have left, and when it would have happened."""

import itertools
import json

import pytest

import optap
from optap.collectors.simulator.model.costing import CostModel
from optap.collectors.simulator.programs import predictor
from optap.collectors.simulator.programs.predictor import Predictor
from optap.collectors.simulator.replay.retarget import retarget
from optap.collectors.simulator.timeline import clock
from optap.errors import OptapWarning
from optap.hardware.catalog import find_device
from optap.plugins import Harvest
from optap.records import DEVICES, FRAMES
from simulator.simulating import ends, inputs, keep, simulate
from support import profile, python_script

MS = 1_000_000
H100 = find_device("H100")
SHAPES, DTYPES, _ = inputs([16384, 16384], [16384, 16384])
[PRODUCT] = CostModel(H100).of_op("aten::mm", SHAPES, DTYPES, None)
PRODUCT_NS = PRODUCT.duration_ns  # over 10 ms
FETCH = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


class Program:
    """One process's records, in the order and the form in which the probes and the CUDA back end give them."""

    ids = itertools.count(1)

    def __init__(self, rank=0, *, names_device=True):
        self.rank, self.pid, self.rows, self.steps = rank, 100 + rank, [], itertools.count()
        self.now = self.step_began = 10**18
        self.device = dict.fromkeys(("host", "vendor", "arch", "family", "db_id"), "x") | {"name": "H100"}
        self.device |= {"device": rank, "ordinal": rank, "memory_bytes": 1 << 30, "rank_id": rank, "pid": self.pid}
        self.device |= {"simulated": names_device, "runtime": "cuda" if names_device else "host"}

    def add(self, frame, start_ns, duration_ns, **row):
        usual = {"rank_id": self.rank, "pid": self.pid, "tid": self.pid, "finished": True, "device": self.rank}
        usual = {name: value for name, value in usual.items() if name in FRAMES[frame].schema.names}
        self.rows.append((frame, usual | {"start_ns": start_ns, "duration_ns": duration_ns, **row}))

    def op(self, name, took_ns, parent=None):
        described = {"name": name, "input_shapes": SHAPES, "input_dtypes": DTYPES, "parent": parent}
        self.add("ops", self.now, took_ns, id=(op := next(self.ids)), self_ns=took_ns, **described)
        self.now += took_ns
        return op

    def call(self, name, took_ns=1000, op=None):
        self.add("runtime_calls", self.now - took_ns - 10, took_ns, id=(call := next(self.ids)), name=name, op=op)
        return call

    def launch(self, name="aten::mm", took_ns=300 * MS, stream=0, **kernel):
        op = self.op(name, took_ns)
        kernel = {"op_type": f"{SHAPES}\n{DTYPES}\n", "communication": False, "op": op} | kernel
        kernel["call"] = self.call("cudaLaunchKernel", took_ns - 20, op)
        self.add("kernels", self.now - 20, 0, name=name, engine="gpu", timing="simulated", stream=stream, **kernel)

    def all_reduce(self, sequence, members="2 0 1"):
        collective = {"communication": True, "group": "0", "sequence": sequence, "bytes": 1 << 30}
        self.launch("c10d::allreduce_", MS, 1, op_type=members, **collective)

    def wait(self, kind="device", **awaited):
        self.now += 2000
        call = self.call("cudaStreamWaitEvent" if kind == "stream_wait" else f"cuda{kind.title()}Synchronize")
        self.add("syncs", self.now - 1010, 1000, kind=kind, call=call, awaited_device=self.rank, **awaited)

    def event(self):
        self.now += 2000
        return self.call("cudaEventRecord")

    def step(self):
        self.add("steps", self.step_began, self.now - self.step_began, step=next(self.steps), source="optimizer")
        self.step_began = self.now


def harvests(programs, every_ns=10**15, stands_for=None, waits=()):
    """Rows come as they end, and long ones show as stuck until then."""
    rows = sorted((row for program in programs for row in program.rows), key=lambda row: ends(row[1]))
    rewriter, now = Predictor(H100, stands_for), 10**18
    rewriter.waits_for_optap += waits
    made = [DEVICES.batch(1, **program.device) for program in programs]
    while rows:
        now += every_ns
        ended, rows = [row for row in rows if ends(row[1]) <= now], [row for row in rows if ends(row[1]) > now]
        stuck = [FRAMES[name].batch(1, **row) for name, row in rows if row["start_ns"] < now - 1000 * MS]
        harvest = Harvest(made + [FRAMES[name].batch(1, **row) for name, row in ended], stuck)
        rewriter.rewrite(harvest, now, final=not rows)
        made = []
        yield harvest


def predicted(folder, *programs, **options):
    return keep(folder / "s", harvests(programs, **options))


def loop(program, body, steps=4):
    for step in range(steps):
        body(step)
        program.step()
    return program


@pytest.mark.parametrize(
    ("waits", "expected_ns"),
    [pytest.param(False, 2 * PRODUCT_NS, marks=pytest.mark.slow), (True, 2 * PRODUCT_NS + 5 * MS)],
)
def test_python_hides_behind_the_kernels_unless_the_host_waits_for_them(tmp_path, waits, expected_ns):
    def body(step):
        program.now += 5 * MS if step else 9000 * MS
        program.launch()
        program.launch()
        waits and program.wait()

    session = predicted(tmp_path, loop(program := Program(), body))
    [row] = session.prediction().to_dict("records")
    assert row["step_ns"] == pytest.approx(expected_ns, rel=0.005) and row["steps"] == 3
    assert session.prediction()[["peak_bytes", "fits"]].isna().all(axis=None)
    assert session.ops["duration_ns"].max() < 50_000 and (session.ops["self_ns"] == session.ops["duration_ns"]).all()
    explained = session.explain()
    assert explained.attrs["examined_ns"] / 3 == pytest.approx(row["step_ns"], rel=0.005)
    assert "predicted" in explained.attrs["verdict"]


def test_an_event_makes_the_host_and_another_stream_wait_only_for_the_work_before_it(tmp_path):
    program = Program()
    program.launch()
    event = program.event()
    program.launch()
    program.wait("stream_wait", stream=1, awaited_stream=0, awaited_call=event)
    program.all_reduce(0)
    program.wait("event", awaited_stream=0, awaited_call=event)
    session = predicted(tmp_path, program)
    first, second, collective = session.kernels.to_dict("records")
    assert collective["start_ns"] == second["start_ns"] == ends(first) + 1000
    assert ends(session.runtime_calls).max() == ends(session.syncs).max() == ends(first)


def two_ranks():
    programs = [Program(0), Program(1)]
    for program in programs:
        for step in range(3):
            program.now += 30 * MS * program.rank
            program.launch(took_ns=(1500 - 1400 * program.rank) * MS)  # on the CPU, the other rank is the slow one
            program.all_reduce(step)
            program.wait()
            program.step()
    return programs


@pytest.mark.parametrize("every_ns", [1100 * MS, pytest.param(10**15, marks=pytest.mark.slow)])
def test_ranks_meet_in_their_collectives_however_the_records_arrive(tmp_path, every_ns):
    session = predicted(tmp_path, *two_ranks(), every_ns=every_ns)
    collectives = session.kernels.query("communication")
    assert (ends(collectives).groupby(collectives["sequence"]).nunique() == 1).all() and len(collectives) == 6
    transfer_ns = CostModel(H100).of_collective("all_reduce", 1 << 30, 2).duration_ns
    assert list(session.prediction()["step_ns"]) == pytest.approx([30 * MS + PRODUCT_NS + transfer_ns] * 2, rel=0.005)


def test_one_process_stands_for_all_ranks_and_a_collective_between_hosts_is_slower(tmp_path):
    def body(step):
        for number, members in enumerate(("8 0 7", "2 0 8")):
            program.all_reduce(2 * step + number, members)

    program = Program()
    program.add("memory", program.now, 0, event="sample", allocator="pytorch", bytes=(1 << 30) + 1)
    session = predicted(tmp_path, loop(program, body, 2), stands_for=16)
    within, between = session.kernels["duration_ns"][:2]
    assert between > 3 * within
    rows = session.prediction()
    assert list(rows["rank_id"]) == list(range(16)) and not rows["fits"].any() and rows["step_ns"].nunique() == 1


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_workers_that_the_cpu_hid_hold_up_the_faster_step(tmp_path, workers):
    program = Program()

    def ask(batch):
        worker = {"pid": 200 + batch % workers, "tid": 200 + batch % workers}
        start_ns = max(program.now, free[batch % workers]) + 1000
        program.add("ranges", start_ns, 120 * MS, name="DataLoader worker: batch", **worker)
        program.add("off_cpu", start_ns, 30 * MS, state="preempted", off_cpu_ns=30 * MS, source="switch", **worker)
        free[batch % workers] = start_ns + 120 * MS
        ready.append(start_ns + 120 * MS)

    def body(step):
        fetched_ns = max(program.now, ready[step]) + 5000
        program.add("ranges", program.now, fetched_ns - program.now, name=FETCH)
        program.now = fetched_ns
        ask(step + 2 * workers)
        program.launch()

    free, ready = [0] * workers, []
    for batch in range(2 * workers):
        ask(batch)
    session = predicted(tmp_path, loop(program, body, 22), every_ns=3000 * MS)
    assert session.prediction()["step_ns"][0] == pytest.approx(90 * MS / workers, rel=0.01)
    assert set(session.off_cpu["source"]) == {"simulated"}
    explained = session.explain()
    assert explained.query("phase == 'data'")["share"].sum() > 0.5
    assert f"{session.prediction()['step_ns'][0] / MS:.1f} ms (median" in explained.attrs["verdict"]


def test_a_wait_for_room_in_the_ring_is_not_the_programs_time(tmp_path):
    program = Program()
    for _ in range(2):
        program.launch(took_ns=MS)
        program.now += 900 * MS
    ops = predicted(tmp_path, program, waits=[(program.pid, 10**18 + 800 * MS)]).ops
    assert ops["start_ns"][1] == ends(ops)[0]


def test_a_wait_does_not_take_the_line_of_the_sample_before_it(tmp_path):
    program = Program()
    program.launch()
    program.wait()
    program.now += 20 * MS
    sample = {"sample_count": 32, "lead_ns": 5 * MS, "state": "running", "holds_gil": True, "python_stack": "[]"}
    program.add("samples", 10**18, program.now - 10**18, **sample)
    samples = predicted(tmp_path, program).samples
    assert samples["duration_ns"].sum() == pytest.approx(20 * MS, rel=0.01) and len(samples) == 2


def test_a_program_that_names_no_device_launches_its_ops_except_while_it_loads_data(tmp_path):
    def body(step):
        program.add("ranges", program.now, 100 * MS, name="enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__")
        program.op("aten::mm", 100 * MS)
        program.op("aten::_linalg_unheard_of", 50 * MS)
        outer = program.op("aten::mm", 200 * MS)
        program.now -= 100 * MS
        program.op("aten::add_", 50 * MS, outer)
        program.now += 50 * MS
        program.op("aten::_local_scalar_dense", 1000)

    session = predicted(tmp_path, loop(program := Program(names_device=False), body), every_ns=1000 * MS)
    assert [*map(json.loads, session.kernels["op_stack"])] == [["aten::mm"]] * 4
    assert session.prediction()["step_ns"][0] == pytest.approx(100 * MS + PRODUCT_NS, rel=0.005)
    assert session.integrity.warnings[0].endswith("of the ops' time on the CPU: aten::_linalg_unheard_of 20.0%")


def test_rows_and_knots_do_not_pile_up_inside_an_op_that_goes_on_for_ever(monkeypatch):
    monkeypatch.setattr(predictor, "_MOST_HELD", 30)
    program = Program()
    program.add("ops", program.now, 10**10, id=0, name="forever", self_ns=0)
    for _ in range(32):
        program.launch()
    found = [sum(len(rows) for of, rows in it.batches if of.name == "kernels") for it in harvests([program], 2000 * MS)]
    assert sum(found) == 32 and found[-1] < 16

    monkeypatch.setattr(clock, "_MOST_KNOTS", 16)
    halving, moments = clock.Clock(), clock.np.arange(1, 1001).reshape(-1, 10) * 10
    for some in moments:
        halving.extend(some, some // 2)
    assert halving._knots.shape[1] <= 26 and (halving.predict(moments.ravel()) == moments.ravel() // 2).all()


@pytest.mark.slow
def test_a_workload_is_predicted_alike_when_it_is_moved_to_a_device_or_run_there(tmp_path):
    direct = simulate(tmp_path / "a", "cnn", ranks=2, steps=3).prediction()
    slow = simulate(tmp_path / "b", "cnn", ranks=2, steps=3, device="A100")
    moved = keep(tmp_path / "moved", retarget(slow.query, H100)).prediction()
    assert list(moved["step_ns"]) == pytest.approx(list(direct["step_ns"]), rel=0.05) and moved["fits"].all()
    assert slow.prediction()["step_ns"][0] > 1.2 * direct["step_ns"][0]


@pytest.mark.slow
def test_a_session_from_before_predictions_has_no_step_until_it_is_simulated_again(tmp_path):
    program = loop(old := Program(), lambda step: old.launch())
    rows = [(name, row | {"call": None} if name == "kernels" else row) for name, row in program.rows]
    batches = [FRAMES[name].batch(1, **row) for name, row in rows if name != "runtime_calls"]
    session = keep(tmp_path / "old", [Harvest([DEVICES.batch(1, **old.device | {"runtime": "simulator"}), *batches])])
    with pytest.warns(OptapWarning, match="the step is unknown"):
        assert optap.load(session.path).prediction()["step_ns"].isna().all()
    again = keep(tmp_path / "again", retarget(session.query, H100))
    assert again.prediction()["step_ns"][0] == pytest.approx(PRODUCT_NS, rel=0.005)


@pytest.mark.parametrize("shape", [[2, 8, 4096, 64], [2, 4096, 8, 64], [2, 4096, 512]])
def test_torch_npus_attention_costs_what_pytorchs_does_in_any_layout(shape):
    model = CostModel(find_device("Ascend910B3"))
    values = [None, None, None, 8, *[None] * 12, 2]
    [own] = model.of_op("npu::npu_fusion_attention", *inputs(*[shape] * 3, *[None] * 14, values=values))
    causal = inputs(*[[2, 8, 4096, 64]] * 3, None, None, values=[None] * 4 + [True])
    assert own.duration_ns == model.of_op("aten::_scaled_dot_product_flash_attention", *causal)[0].duration_ns


@pytest.mark.slow
def test_a_real_gpu_script_waits_for_its_loader_and_then_for_its_kernels(tmp_path):
    source = """
        import time, torch

        def slowly(rows):
            time.sleep(0.1)
            return torch.zeros(1, 8192)

        model = torch.nn.Linear(8192, 8192).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for row in torch.utils.data.DataLoader(range(5), collate_fn=slowly):
            loss = model(row.cuda().expand(8192, -1)).sum()
            loss.backward()
            optimizer.step()
            loss.item()
    """
    done = profile(tmp_path, python_script(tmp_path, source), flags=["--simulate", "H100", "--no-compute"])
    [row], busy_ns = done.session.prediction().to_dict("records"), done.session.step_summary()["busy_ns"].iloc[-1]
    assert row["step_ns"] == pytest.approx(100 * MS + busy_ns, rel=0.25) and busy_ns > 30 * MS
    assert row["fits"] and row["peak_bytes"] > 512 << 20 and "predicted step" in done.stderr
    assert "DataLoader" in done.stderr and done.session.explain().iloc[0]["function"] == "slowly"
