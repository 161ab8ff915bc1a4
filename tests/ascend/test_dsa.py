"""Random number tasks: the two builders, the simulated unit, and the hook that decodes their entries."""

import ctypes
import random
import struct
from dataclasses import replace

import numpy as np
import pytest

from ascend.ascend_programs import HERE
from ascend.simulated import run_simulated
from optap.collectors.simulator.ascend import dsa
from optap.collectors.simulator.ascend.dsa import DsaError, TaskDefinition, Violation
from support import ROOT, compile_native

BAD_PARAMETER, UNSUPPORTED = 107000, 207000
COUNT, SEED, INPUT1, INPUT2, COUNTER = INPUTS = [0x10_0000_0000 + 0x100 * place for place in range(5)]
OUTPUT, FIRST, LAST = 0x20_0000_0000, 0x30_0000_0100, 0x30_0000_0200
BY_ADDRESS = TaskDefinition("uniform", "float32", INPUTS[:4], [OUTPUT], [FIRST, LAST])
ONE, TWO = struct.pack("<f", 1), struct.pack("<f", 2)


def words(data):
    return list(struct.unpack(f"<{len(data) // 8}Q", data))


def test_an_entry_byte_by_byte():
    task = dsa.build(replace(BY_ADDRESS, seed=0x1122334455667788, count=(5 << 32) + 9, input1=ONE, input2=TWO))
    control = 1 | 1 << 1 | 6 << 4 | 0b00110 << 10 | 0b1100110 << 15
    assert task.entry[:16] == bytes([15, *[0] * 7]) + struct.pack("<I", control) + bytes([0, 0, 100, 0])
    low_and_high = (0, 0x20, 0x100, 0x30, 0x200, 0x30, 0x55667788, 0x11223344, 9, 5, 0, 0)
    assert struct.unpack("<12I", task.entry[16:]) == low_and_high
    assert task.parameters == ONE + bytes(4) + TWO + bytes(4)


def test_a_definition_carries_the_fields_that_the_graph_engine_copies():
    given = replace(BY_ADDRESS, entry_type=33, start=0, algorithm=5, valid_bitmap=0b10001, immediate_bitmap=0b0100010)
    entry = dsa.build(given).entry
    control = 1 << 1 | 6 << 4 | 5 << 7 | 0b10001 << 10 | 0b0100010 << 15
    assert entry[:12] == bytes([33, *[0] * 7]) + struct.pack("<I", control)
    assert entry[12:] == dsa.build(BY_ADDRESS).entry[12:]
    assert dsa.build(replace(BY_ADDRESS, seed=1, valid_bitmap=0, immediate_bitmap=0)).entry[9:12] == bytes(3)


def test_operands_by_address_come_from_the_inputs_and_input2_follows_input1():
    task = dsa.build(replace(BY_ADDRESS, input2=bytes(99)))
    assert words(task.entry[40:56]) == [SEED, COUNT]
    assert words(task.parameters) == [INPUT1, INPUT2]
    assert (dsa.describe(task.entry)["seed"], dsa.describe(task.entry)["random_count"]) == (None, None)


@pytest.mark.parametrize(
    ("inputs", "workspaces", "parameters", "state"),
    [(3, 2, 1, FIRST), (4, 1, 1, INPUT2), (4, 2, 2, FIRST), (5, 1, 2, COUNTER), (5, 2, 2, FIRST), (4, 3, 1, INPUT2)],
)
def test_input2_and_the_state_depend_on_how_many_inputs_and_workspaces_there_are(inputs, workspaces, parameters, state):
    task = dsa.build(replace(BY_ADDRESS, inputs=INPUTS[:inputs], workspaces=[1, FIRST, LAST][-workspaces:]))
    assert words(task.parameters) == [INPUT1, INPUT2][:parameters]
    assert words(task.entry[24:40]) == [state, LAST]


@pytest.mark.parametrize(
    ("change", "violation"),
    [
        ({"outputs": []}, Violation.NOT_ONE_OUTPUT),
        ({"outputs": [1, 2]}, Violation.NOT_ONE_OUTPUT),
        ({"workspaces": []}, Violation.NO_WORKSPACE),
        ({"inputs": [1, 2]}, Violation.TOO_FEW_INPUTS),
        ({"input1": bytes(9)}, Violation.IMMEDIATE_TOO_LONG),
        ({"input1": ONE, "input2": bytes(9)}, Violation.IMMEDIATE_TOO_LONG),
        ({"seed": 2**64}, Violation.IMMEDIATE_TOO_LONG),
        ({"count": bytes(9)}, Violation.IMMEDIATE_TOO_LONG),
        ({"distribution": "poisson"}, Violation.UNKNOWN_DISTRIBUTION),
        ({"dtype": "float64"}, Violation.UNKNOWN_DTYPE),
        ({"algorithm": 8}, Violation.FIELD_TOO_WIDE),
        ({"valid_bitmap": -1}, Violation.FIELD_TOO_WIDE),
        ({"outputs": [-1]}, Violation.BAD_ADDRESS),
    ],
)
def test_each_broken_rule_is_named(change, violation):
    with pytest.raises(DsaError, match=violation.name) as raised:
        dsa.build(replace(BY_ADDRESS, **change))
    assert raised.value.violation == violation


def test_the_c_builder_agrees_with_the_python_one(tmp_path):
    source = ROOT / "collectors/simulator/ascend/dsa_builder.c"
    builder = ctypes.CDLL(compile_native(tmp_path / "builder.so", "-shared", "-fPIC", source))
    pick, outcomes = random.Random(1), set()

    def operand():
        return pick.choice([None, pick.randbytes(pick.choice([1, 2, 4, 8, 8, 8, 8, 9]))])

    for _ in range(2000):
        counts = pick.choice([2, *[3, 4, 5, 6] * 3]), pick.choice([0, 2, *[1] * 20]), pick.choice([0, *[1, 2, 3] * 4])
        buffers = [[pick.getrandbits(64) for _ in range(count)] for count in counts]
        kind, dtype, operands = (
            pick.randrange(5),
            pick.randrange(8),
            [operand(), operand(), operand(), operand() or b""],
        )
        lists = [struct.pack(f"<{len(each)}Q", *each) for each in buffers]
        values = [value and ctypes.create_string_buffer(value) for value in (*lists, *operands)]
        sizes = [*counts, *(len(value or b"") for value in operands)]
        fields = [(ctypes.addressof(value) if value else 0, size) for value, size in zip(values, sizes, strict=True)]
        built = ctypes.create_string_buffer(88)
        widths = {"entry_type": 6, "start": 1, "algorithm": 3, "valid_bitmap": 5, "immediate_bitmap": 7}
        given = {name: pick.randrange(2**bits + 1) for name, bits in widths.items() if pick.random() < 0.3}
        optional = [word for name in widths for word in (name in given, given.get(name, 0))]
        status = builder.optapDsaBuild(struct.pack("<2I14Q10I", kind, dtype, *sum(fields, ()), *optional), built)
        names = (*dsa.DISTRIBUTIONS, "other")[kind], (*dsa.DTYPES, "other")[dtype]
        try:
            expected = dsa.build(TaskDefinition(*names, *buffers, *operands, **given))
        except DsaError as error:
            expected = error.violation
        assert (status or (built[:64], built[64 : 64 + built.raw[80]])) == expected
        outcomes.add(status)
    assert outcomes == {0, *Violation} - {Violation.BAD_ADDRESS}


@pytest.fixture(scope="module")
def run_on(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dsa")

    def run_on(chip):
        recording = run_simulated(folder, HERE / "random_tasks.c", chip=chip)
        lines = [line.split() for line in recording.done.stdout.splitlines()]
        recording.statuses = {name: int(status) for name, status, _ in lines}
        recording.outputs = {name: bytes.fromhex(output)[1:] for name, _, output in lines}
        return recording

    return run_on


@pytest.fixture(scope="module")
def launched(run_on):
    return run_on("Ascend910B3")


def test_the_hook_decodes_each_entry_that_was_accepted(launched):
    columns = ("op_type", "distribution", "random_dtype", "seed", "random_count")
    assert launched.rows("kernels", *columns) == [
        ("DSAGenBitMask", "bitmask", "float32", 0x100000002, 4096),
        ("DSARandomUniform", "uniform", "float16", -1, None),
        ("DSARandomUniform", "uniform", "int32", None, 4096),
        ("DSARandomTruncatedNormal", "truncated_normal", "bfloat16", 0x100000002, 4096),
        *[("DSARandomNormal", "normal", "float32", None, None)] * 3,
    ]
    assert set(launched.rows("kernels", "engine", "timing")) == {("dsa", "simulated")}
    modelled = dsa.build(dsa.random_task("bitmask", "float32", seed=0x100000002, count=4096))
    assert dsa.describe(modelled.entry).items() <= launched.rows("kernels")[0].items()


def test_bad_entries_are_refused(launched):
    refused = {name: status for name, status in launched.statuses.items() if status}
    bad = ["too_many", "bad_address", "bad_distribution", "short", "null"]
    assert refused == {**dict.fromkeys(bad, BAD_PARAMETER), "other_unit": UNSUPPORTED}


def test_the_numbers_have_the_distribution_asked_for(launched):
    outputs = launched.outputs
    assert np.unpackbits(np.frombuffer(outputs["mask"], np.uint8)).mean() == pytest.approx(0.75, abs=0.03)
    halves = np.frombuffer(outputs["halves"], np.float16).astype(float)
    assert -1 <= halves.min() < -0.99 and 2.99 < halves.max() < 3 and halves.mean() == pytest.approx(1, abs=0.1)
    assert set(np.frombuffer(outputs["dice"], np.int32)) == set(range(-2, 4))
    truncated = (np.frombuffer(outputs["truncated"], np.uint16).astype(np.uint32) << 16).view(np.float32)
    assert 1.9 < abs(truncated).max() <= 2 and truncated.std() == pytest.approx(0.88, abs=0.04)
    normal = np.frombuffer(outputs["normal"], np.float32)
    assert (normal.mean(), normal.std()) == pytest.approx((10, 2), abs=0.12)


def test_the_seed_and_counter_decide_the_numbers(launched):
    assert launched.outputs["normal"] == launched.outputs["again"] != launched.outputs["next"]


@pytest.mark.parametrize(
    ("chip", "status"),
    [
        ("Ascend910_9391", 0),
        ("Ascend910B", UNSUPPORTED),
        ("Ascend310P3", UNSUPPORTED),
        ("Ascend950PR_9599", UNSUPPORTED),
    ],
)
def test_only_two_families_have_the_unit(run_on, chip, status):
    recording = run_on(chip)
    assert recording.statuses["mask"] == status
    assert len(recording.rows("kernels")) == (0 if status else 7)


def test_the_example(tmp_path):
    recording = run_simulated(tmp_path, ROOT / "examples/ascend/dropout_mask.c")
    assert recording.done.stdout == "90% kept\n"
    assert recording.rows("kernels", "name", "seed", "random_count") == [("DSAGenBitMask", 42, 65536)]
