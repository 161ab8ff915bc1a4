"""The choice of a chance, against programs whose costs are known."""

import random

import pytest

from optap.collectors.ring.budgeting import window_in
from optap.errors import OptapError
from optap.recording.budget import Governor, Round, StepCost, parse_budget
from support import assert_one_clear_line, cli


def simulate(budget, step_ns, added_ns, events, base=0.006, seconds=300):
    """Returns the governor, the true slowdown, and the share of steps that were recorded."""
    governor, draws = Governor(budget), random.Random(1)
    count = recorded = lost_ns = 0
    while count * step_ns < seconds * 1e9:
        numbers = range(count, count := count + max(1, 5 * 10**9 // step_ns))
        chosen = [number in (2, 5) or draws.random() < governor.chance for number in numbers]
        steps = [(round(step_ns * draws.gauss(1, 0.03)) + added_ns * it, it) for it in chosen]
        elapsed_ns, recorded_ns = sum(ns for ns, _ in steps), sum(ns for ns, it in steps if it)
        own_ns = round(base * elapsed_ns + 0.01 * recorded_ns + 400 * events * sum(chosen))
        governor.take(Round(elapsed_ns, own_ns, steps, recorded_ns, events * sum(chosen), events * sum(chosen)))
        recorded, lost_ns = recorded + sum(chosen), lost_ns + own_ns + added_ns * sum(chosen)
    return governor, lost_ns / (count * step_ns), recorded / count


@pytest.mark.parametrize(
    ("budget", "step_ns", "added_ns", "events"),
    [
        (0.02, 20_000_000, 13_000_000, 14_000),  # bound by the host
        (0.10, 20_000_000, 13_000_000, 14_000),
        (0.02, 50_000_000, 0, 30_000),  # bound by the device, so only optap's own process counts
        (0.02, 20_000_000, 10_000_000, 100),  # far dearer than its events suggest
        (0.02, 3_000_000_000, 12_000_000, 12_000),
    ],
)
def test_most_of_the_budget_is_used_and_no_more(budget, step_ns, added_ns, events):
    governor, slowdown, _ = simulate(budget, step_ns, added_ns, events)
    assert 0.6 * budget < slowdown <= budget
    assert governor.account.spent == pytest.approx(slowdown, rel=0.2)


def test_a_budget_below_what_stays_on_records_only_the_first_measurements():
    governor, _, share = simulate(0.003, 20_000_000, 13_000_000, 14_000)
    assert (round(share * 15_000), governor.can_follow_up) == (2, False)


def test_some_steps_stay_unrecorded_however_large_the_budget():
    governor, _, share = simulate(1, 50_000_000, 5_000_000, 1000)
    assert 0.8 < share < 0.9
    assert governor.account.measured == pytest.approx(0.1, abs=0.02)


def test_the_cost_of_a_step_is_measured_through_a_drift_in_speed():
    cost = StepCost()
    for number in range(2000):
        is_recorded = number % 37 == 9
        cost.add(round(1e6 * (1 + number / 2500) * (1.5 if is_recorded else 1)), is_recorded)
    share, error = cost.measured()
    assert (share, error) == pytest.approx((0.5, 0), abs=0.01)


def test_windows_of_time_are_nested_and_have_no_period():
    starts = []
    for period in range(1_700_000_000, 1_700_000_400):
        (start, end), (wider_start, wider_end) = window_in(period, 0.02), window_in(period, 0.3)
        assert period * 10**9 <= wider_start <= start < end <= wider_end <= (period + 1) * 10**9
        starts.append(start % 10**9 // 10**8)
    assert min(map(starts.count, range(10))) > 20
    rare = [window_in(period, 0.002) for period in range(1, 2001)]
    assert sum(end - start for start, end in rare) == pytest.approx(0.002 * 2000e9, rel=0.15)


@pytest.mark.parametrize("text", ["", "%", "two", "0", "0%", "-1%", "101%", "nan", "inf", "2%%", "2/10"])
def test_a_bad_percentage(text):
    with pytest.raises(OptapError, match="percentage above 0 and up to 100"):
        parse_budget(text)


def test_the_percent_sign_is_optional():
    assert parse_budget("2%") == parse_budget("2") == 4 * parse_budget("0.5 %") == 0.02


@pytest.mark.parametrize("flags", ["--paused", "--duty 1/2", "--simulate H100", "--sanitize", "--checks race"])
def test_flags_that_do_not_go_with_a_budget(tmp_path, flags):
    done = cli("run", "--budget", "2%", *flags.split(), "-o", tmp_path / "session", "--", "true")
    assert_one_clear_line(done, "--budget", flags.split()[0])
    assert not (tmp_path / "session").exists()
