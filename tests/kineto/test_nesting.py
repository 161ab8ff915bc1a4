import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from optap.collectors.importers.parsing.nesting import MAX_STACK, NONE, Nesting, op_names_and_stacks

INTERVALS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12), st.integers(0, 12)), max_size=25)


def columns(intervals):
    return np.array(intervals, np.int64).reshape(-1, 3).T


def innermost(intervals, thread, start, duration, before=None):
    around = [
        (begin, -length, index)
        for index, (owner, begin, length) in enumerate(intervals)
        if owner == thread and begin <= start and begin + length >= start + duration
    ]
    return max((key for key in around if before is None or key < before), default=(NONE,))[-1]


@given(INTERVALS, INTERVALS)
def test_agrees_with_comparing_every_pair(ops, calls):
    nesting = Nesting(*columns(ops))
    parents = [innermost(ops, *op, before=(op[1], -op[2], index)) for index, op in enumerate(ops)]
    assert nesting.parents.tolist() == parents
    assert nesting.enclosing(*columns(calls)).tolist() == [innermost(ops, *call) for call in calls]
    children = [sum(op[2] for op, parent in zip(ops, parents, strict=True) if parent == i) for i in range(len(ops))]
    assert nesting.self_ns().tolist() == [max(0, op[2] - taken) for op, taken in zip(ops, children, strict=True)]


def test_one_parent_of_very_many():
    starts = np.arange(600_000)
    durations = np.ones_like(starts)
    durations[0] = len(starts)
    nesting = Nesting(np.zeros_like(starts), starts, durations)
    assert (nesting.parents[1:] == 0).all() and nesting.self_ns()[0] == 1


def test_stacks_are_outermost_first():
    names, stacks = op_names_and_stacks(
        np.array([2, NONE, 0, 3, 2]), np.array([NONE, 0, 1, NONE]), np.array([0, 1, 2, 2]), ["a", "é", "c"]
    )
    assert names.to_pylist() == ["c", None, "a", "c", "c"]
    assert stacks.to_pylist() == ['["a", "é", "c"]', None, '["a"]', '["c"]', '["a", "é", "c"]']


def test_a_deep_stack_keeps_its_innermost_ops():
    names = [str(depth) for depth in range(500)]
    _, stacks = op_names_and_stacks(np.array([499]), np.arange(-1, 499), np.arange(500), names)
    assert json.loads(stacks[0].as_py()) == names[-MAX_STACK:]


def test_a_call_finds_its_op_far_above_the_last_that_began():
    depths = np.arange(100_000)
    nesting = Nesting(depths * 0, depths, 2 * (len(depths) - depths))
    as_each_ends = 2 * len(depths) - depths
    assert (nesting.enclosing(depths * 0, as_each_ends) == depths).all()
    assert nesting.enclosing(depths[:1], as_each_ends[:1] + 1).tolist() == [NONE]
