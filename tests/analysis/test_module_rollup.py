import pytest

import optap
from analysis.building import rows
from support import cli

COLUMNS = ("ops", "self_ns", "total_ns", "device_ns", "top_op")


@pytest.fixture
def session(build):
    build.device()
    at = 0
    for name, path, classes, took in [
        ("aten::relu", "Net", "Net", 1),
        ("aten::tanh", "Net.Tanh", "Net.Tanh", 2),
        *[("aten::add", f"blocks.{block}", "Net.Sequential.Sequential", 30) for block in range(3)],
        *[("aten::mm", f"blocks.{block}.{n}", "Net.Sequential.Sequential.Linear", 20) for block in "012" for n in "01"],
        ("aten::empty", None, None, 4),
    ]:
        op = build.op(name, at, at := at + took, module=path, module_classes=classes)
        if name == "aten::mm":
            build.kernel("gemm", at, at + 5, op)
    return build.load()


def test_a_class_that_is_inside_itself_counts_each_op_once(session):
    assert rows(session.module_summary(by_class=True), "module_class", "modules", *COLUMNS) == [
        ("Net", 1, 1, 1, 213, 30, "aten::relu"),
        ("Sequential", 4, 3, 90, 210, 30, "aten::add"),
        ("Linear", 6, 6, 120, 120, 30, "aten::mm"),
        (None, 0, 1, 4, 4, 0, "aten::empty"),
        ("Tanh", 1, 1, 2, 2, 0, "aten::tanh"),
    ]


def test_deeper_modules_count_as_the_one_around_them(session):
    assert rows(session.module_summary(depth=1), "module", *COLUMNS) == [
        ("blocks", 9, 210, 210, 30, "aten::mm"),
        (None, 1, 4, 4, 0, "aten::empty"),
        ("Net", 2, 3, 3, 0, "aten::tanh"),
    ]
    assert rows(session.module_summary(by_class=True, depth=1), "module_class", "modules", "self_ns", "total_ns") == [
        ("Net", 1, 3, 213),
        ("Sequential", 1, 210, 210),
        (None, 0, 4, 4),
    ]


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize("depth", [None, 1, 2, 99])
def test_self_times_add_up_to_the_sessions(session, by_class, depth):
    summary = session.module_summary(by_class=by_class, depth=depth)
    assert summary[["ops", "self_ns", "self_device_ns"]].sum().tolist() == [12, 217, 30]


@pytest.mark.parametrize("depth", [0, -1, 1.5, "2"])
def test_a_depth_that_is_no_level_is_refused(session, depth):
    with pytest.raises(optap.OptapError, match="depth takes a whole number of 1 or more"):
        session.module_summary(depth=depth)


def test_classes_that_were_not_recorded_are_unknown(build):
    build.op("aten::mm", 0, 5, module="blocks.0")
    build.op("aten::mm", 5, 8, module="blocks.1")
    with pytest.warns(optap.OptapWarning, match="classes of some modules are unknown"):
        assert rows(build.load().module_summary(by_class=True), "module_class", "modules", "total_ns") == [
            ("(unknown)", 2, 8)
        ]


def test_the_command_takes_a_class_and_a_depth(session):
    table = cli("report", session.path, "--by", "class", "--depth", "1").stdout
    assert "Sequential" in table and "(no module)" in table and "Linear" not in table
    assert "--depth needs --by module" in cli("report", session.path, "--depth", "1").stderr


def test_without_modules_there_are_no_rows(build):
    build.op("aten::mm", 0, 5)
    assert build.load().module_summary(by_class=True, depth=2).empty
