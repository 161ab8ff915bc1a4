"""The Python API, and the examples written with it."""

import re
import runpy

import pytest

import optap
from optap.kernel import Machine
from optap.sanitizer import PARTS
from support import ROOT

FAULTY = sorted(path.with_stem(path.stem[:-6]) for path in (ROOT / "examples/sanitizer").glob("*_fixed.py"))


def findings_of(path):
    return runpy.run_path(str(path))["machine"].check()


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("path", FAULTY, ids=lambda path: path.stem)
def test_each_fault_is_found_at_its_marked_line_and_its_twin_is_clean(path):
    lines = enumerate(path.read_text().splitlines(), 1)
    marked = [(mark[1], str(path), number) for number, line in lines if (mark := re.search(r"  # (\w+)$", line))]
    assert marked and sorted(findings_of(path)[["kind", "file", "line"]].itertuples(index=False)) == marked
    assert findings_of(path.with_stem(f"{path.stem}_fixed")).empty


def test_every_kind_of_kernel_fault_has_an_example():
    kinds = {
        kind for check, parts in PARTS.items() if check != "host-memory" for each in parts.values() for kind in each
    }
    assert kinds <= {path.stem for path in FAULTY}


def test_every_instruction_is_recorded_at_its_callers_line():
    def kernel(core, x, y):
        tile = core.buffer(128)
        core.set_mask(40, mode="count")
        core.vector("Duplicate", tile, repeats=1)
        with core.fused():
            core.copy(tile, x[-4096:])
        core.collective("AllGather", y, x[:64])
        core.all_to_all_v(y, x, sends=[(0, 3), (3, 5)], receives=[(8, 1), (0, 2)])
        core.load(x[1])
        core.store(y[2])
        core.set_cross_sync(x, 2, pipe="V")
        core.wait_cross_sync(x, 2, poll=True)
        core.device_barrier()
        core.report(7, bytes(16))

    machine = Machine(devices=2)
    x, y = machine.alloc(128, filled=True), machine.alloc(128)
    machine.launch(kernel, x, y, devices=[1])
    machine.free(y)
    rows = machine.session().mstx.query("launch == 1").iloc[1:-1]
    assert list(rows["line"] - kernel.__code__.co_firstlineno) == [2, 2, 3, 6, 7, 7, 8, 9, 10, 11, 12, 13]
    assert set(rows["file"]) == {__file__} and set(rows["device"]) == {1} and set(rows["kernel"]) == {"kernel"}
    assert rows.query("kind == 'vec_fill'")[["mask_mode", "mask0"]].to_numpy().tolist() == [["count", 40]]
    by_rank = rows.query("kind == 'hcclv'")
    assert list(by_rank["src_address"] - x.address) == [0, 6] and list(by_rank["dst_address"] - y.address) == [16, 0]
    assert list(by_rank["src_size"]) == [6, 10] and list(by_rank["dst_size"]) == [2, 4]
    assert list(machine.check()["kind"]) == ["unused"] and machine.check("no-unused").empty


def test_a_kernel_that_raises_is_cut_short_and_not_blamed_for_its_flags():
    def kernel(core):
        core.wait_flag("V", "MTE3")
        raise KeyError

    machine = Machine()
    with pytest.raises(KeyError):
        machine.launch(kernel)
    with pytest.warns(optap.OptapWarning, match="the launch of kernel at .* was cut short"):
        findings = machine.check()
    assert findings.empty and not findings.attrs["complete"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda core, x: core.set_flag("MTE9", "V"), "on_pipe of set_flag must be one of S, V, M"),
        (lambda core, x: core.copy(core.buffer(8), x[:5]), "use copy_pad"),
        (lambda core, x: core.copy(core.buffer(8), x, length=-1), "burst_length of data_copy must be a whole number"),
        (lambda core, x: core.vector("Abs", x, x), "a tensor in UB"),
        (lambda core, x: core.buffer(8, "half"), "dtype must be one of"),
        (lambda core, x: x[::2], "contiguous"),
        (lambda core, x: Machine("H100"), "not an Ascend chip"),
    ],
)
def test_a_misuse_of_the_api_says_what_is_wrong(mistake, message):
    machine = Machine()
    with pytest.raises(optap.OptapError, match=message):
        machine.launch(mistake, machine.alloc(16))


def test_an_index_before_a_buffer_is_a_finding_and_not_an_exception():
    machine = Machine()
    machine.launch(lambda core: core.vector("Duplicate", core.buffer(16)[-16:0]))
    assert list(machine.check()["kind"]) == ["out_of_bounds"]
