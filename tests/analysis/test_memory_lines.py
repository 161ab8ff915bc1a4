import pytest

from analysis.building import rows

FLOORS = {  # by line: what it holds between steps, and its growth
    1: (lambda step: 1000 * step, 1000),
    2: (lambda step: 1000 * step + 1500 * (step % 2), pytest.approx(1000, rel=0.05)),
    3: (lambda step: 8000 * (step // 8), 1000),
    4: (lambda step: 1000 * max(step - 20, 0), 1000),
    5: (lambda _step: 5000, None),
    6: (lambda step: 1000 * min(step, 12), None),  # a cache that fills
    7: (lambda step: 9000 * (step > 20), None),
    8: (lambda step: 1000 * (step % 20), None),  # a list that each epoch empties
}


@pytest.mark.parametrize("has_steps", [True, False])
def test_only_steady_growth_is_a_leak(build, has_steps):
    for step in range(40):
        end = (step + 1) * 10**9
        if has_steps:
            build.step(step, end - 10**9, end)
        for line, (held, _) in FLOORS.items():
            amounts = {"bytes": held(step) + 1, "least_bytes": min(held(max(step - 1, 0)), held(step)), "blocks": 1}
            build.holding("step", end - 1, file="train.py", line=line, small_bytes=0, **amounts)
        build.holding("step", end - 1, bytes=0)
    found = rows(build.load().memory_lines(), "line", "step_growth_bytes" if has_steps else "growth_bytes_per_s")
    assert dict(found) == {line: growth for line, (_, growth) in FLOORS.items()}
