import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from optap.util.arrays import ARROW_TYPES, bounded_slices, factorize, presence, present_values, text_array

INTEGERS = st.integers(-(2**63), 2**63 - 1)


@given(st.lists(INTEGERS) | st.builds(lambda low, steps: [low // 2 + step for step in steps], INTEGERS, st.binary()))
def test_factorizing_gives_each_value_once_and_every_row_back(values):
    codes, distinct = factorize(np.array(values, np.int64))
    assert sorted(distinct) == sorted(set(values))
    assert distinct[codes].tolist() == values


def test_factorizing_takes_the_largest_text_ids():
    codes, distinct = factorize(np.array([2**32 - 1, 2**32 - 3, 2**32 - 1], np.uint32))
    assert distinct[codes].tolist() == [2**32 - 1, 2**32 - 3, 2**32 - 1]


@given(
    st.sampled_from([("int", INTEGERS), ("bool", st.booleans()), ("text", st.sampled_from("abc"))]).flatmap(
        lambda kind: st.tuples(st.just(kind[0]), st.lists(st.none() | kind[1]))
    ),
    st.integers(0, 12),
)
def test_a_slice_is_read_from_its_own_start(column, start):
    type, values = column
    array, wanted = pa.array(values, ARROW_TYPES[type])[start:], values[start:]
    found = present_values(array).tolist()
    if type == "text":
        found = [array.dictionary[code].as_py() for code in found]
    assert found == [value for value in wanted if value is not None]
    present = presence(array)
    assert present is None if None not in wanted else present.tolist() == [value is not None for value in wanted]


def test_a_dictionary_may_have_repeats_and_nulls():
    array = text_array(np.array([2, 1, 0, 3]), ["a", None, "b", "a"], np.array([True, True, False, True]))
    assert array.to_pylist() == ["b", None, None, "a"]
    assert array.dictionary.to_pylist() == ["a", "b"]


def test_slices_are_bounded_by_their_text_and_drop_what_they_do_not_use():
    names = [None, *(f"{number}".ljust(1000) for number in range(100)), "x" * 50_000, "last"]
    table = pa.table({"name": text_array(np.arange(len(names)), names)})
    slices = [part["name"] for part in bounded_slices(table, most_rows=41, most_bytes=40_000)]
    assert [name for part in slices for name in part.to_pylist()] == names
    assert [len(part) for part in slices] == [41, 40, 21, 1]
    assert [len(part.chunk(0).dictionary) for part in slices] == [40, 40, 21, 1]
