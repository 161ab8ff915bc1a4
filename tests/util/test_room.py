import pytest

from optap.util.room import room_on

MIB, GIB, TIB = 2**20, 2**30, 2**40


def fill(size, free, takers):
    """What each takes, when they write in turn until none may."""
    held = [0] * takers
    while True:
        before = sum(held)
        for taker in range(takers):
            held[taker] += min(room_on(size, free - sum(held), held[taker]), free // 1000)
        if sum(held) == before:
            return held


@pytest.mark.parametrize(
    ("size", "free", "takers", "least_each", "least_left"),
    [
        (64 * MIB, 64 * MIB, 1, 7 * MIB, 56 * MIB),
        (64 * MIB, 64 * MIB, 8, MIB, 47 * MIB),
        (TIB, 30 * MIB, 1, MIB // 2, 29 * MIB),
        (TIB, 30 * MIB, 4, MIB // 2, 26 * MIB),
        (10 * TIB, 100 * GIB, 1, 12 * GIB, 87 * GIB),
    ],
)
def test_takers_get_a_useful_share_and_leave_the_most(size, free, takers, least_each, least_left):
    held = fill(size, free, takers)
    assert min(held) >= least_each and free - sum(held) >= least_left


def test_room_shrinks_as_the_program_fills_the_disk():
    assert [room_on(TIB, free, GIB) > 0 for free in (100 * GIB, 5 * GIB, 0)] == [True, False, False]
