"""What `optap run --budget` costs, and what it still finds. `python budget.py hour` adds the hour's run.

Two runs of one program differ by far more than 2%, so the cost is summed from three parts that each can be measured:
- the CPU time of optap's own process, all of which is taken to be the program's loss;
- the CPU time by which each recorded step, and the one after it, exceed the unrecorded steps around them;
- the hook that stays on, by taking it out for every other step of one process.
optap's own account is only shown beside that.
"""

import sys

import numpy as np
from common import HERE, Figure, run, scratch, size_on_disk

import optap

WORKLOAD = [sys.executable, HERE / "budget_workload.py"]
WARM_UP, STEPS, SLOW_STEP, PAIRS = 1500, 6000, 3777, 3000
NEIGHBOURS = 4  # on each side


def measure(rounds):
    with scratch() as folder:
        hooks = yield from floor(folder)
        yield from transformer(folder, hooks)
        yield from gpt2(folder)


def record(folder, budget, *arguments):
    done = run([*WORKLOAD, *arguments], session=folder, options=["--budget", budget] if budget else [])
    return done.result, optap.load(folder)


def recording_cost(result, session, first):
    """The nanoseconds that each recorded step from `first` on added, and the mean of an unrecorded one."""
    times = np.array(result["cpu_ns"])
    recorded = session.steps.sort_values("step")["recorded"].to_numpy(bool)[: len(times)]
    touched = recorded | np.r_[False, recorded[:-1]]
    plain, numbers = np.flatnonzero(~touched)[1:], np.arange(len(times))
    extra = np.zeros(len(times))
    for number in numbers[touched & (numbers >= first)]:
        at = np.searchsorted(plain, number)
        owner = number - (not recorded[number])
        extra[owner] += times[number] - times[plain[max(0, at - NEIGHBOURS) : at + NEIGHBOURS]].mean()
    return extra[recorded & (numbers >= first)], times[plain[plain >= first]].mean()


def floor(folder):
    result, _ = record(folder / "floor", "0.01%", "transformer", WARM_UP, STEPS, -1, PAIRS)
    own, (ratio, error) = result["own_s"] / (sum(result["cpu_ns"][WARM_UP:]) / 1e9), result["hooks"]
    detail = f"optap's process {own:.2%}, hooks {ratio - 1:.2%} ± {error:.2%}"
    yield Figure("No step recorded, narrow transformer", 100 * (own + ratio - 1), "% more CPU time", 1, detail=detail)
    return ratio - 1


def transformer(folder, hooks):
    result, session = record(folder / "narrow", "2%", "transformer", WARM_UP, STEPS, SLOW_STEP, 0)
    extra, step_ns = recording_cost(result, session, WARM_UP)
    own, added = result["own_s"] * 1e9 / (STEPS * step_ns), extra.sum() / (STEPS * step_ns)
    error = extra.std() * len(extra) ** 0.5 / (STEPS * step_ns)
    detail = (
        f"optap's process {own:.2%}, hooks {hooks:.2%}, {len(extra)} of {STEPS:,} steps {added:.2%} ± {error:.2%}; "
        f"by its own account {session.query.info.budgets[0].spent:.2%}"
    )
    yield Figure("Budget of 2%, narrow transformer", 100 * (own + added + hooks), "% more CPU time", 2, detail=detail)
    detail = f"optap says {session.query.info.budgets[0].slowdown:.0%}"
    yield Figure("A recorded step of it", 100 * extra.mean() / step_ns, "% more CPU time", detail=detail)

    slowest = next((line for line in session.explain().attrs["verdict"].splitlines() if line.startswith("Slowest")), "")
    is_explained = all(word in slowest for word in (f" {SLOW_STEP} ", "blocked", "save_checkpoint"))
    yield Figure(f"A slow step among {WARM_UP + STEPS:,}", is_explained, "explained", at_least=1, detail=slowest)

    whole = record(folder / "whole", None, "transformer", 0, 600, -1, 0)[1].narrow(steps=range(100, 600))
    sampled, full = (it.op_summary().set_index("name") for it in (session, whole))
    gaps = (sampled["self_ns"] / sampled["self_ns"].sum()).sub(full["self_ns"] / full["self_ns"].sum(), fill_value=0)
    detail = f"the largest of {len(gaps)} ops, {gaps.abs().idxmax()}"
    yield Figure("An op's share, against a full recording", 100 * gaps.abs().max(), "points", 2, detail=detail)
    ratio = sampled["calls"].sum() / (WARM_UP + STEPS) / (full["calls"].sum() / 500)
    yield Figure("Estimated calls, against a full recording", ratio, "times")


def gpt2(folder):
    """A step takes seconds and varies by more than the budget. So what recording adds comes from a narrow twin."""
    extra, _ = recording_cost(*record(folder / "twin", "10%", "narrow", 5, 250, -1, 0), first=5)
    result, session = record(folder / "small", "2%", "small", 3, 14, -1, 0)
    recorded = int(session.steps.query("step >= 3")["recorded"].sum())
    own, added = result["own_s"] / result["wall_s"], recorded * extra.mean() / 1e9 / result["wall_s"]
    detail = (
        f"optap's process {own:.2%}, {recorded} of 14 steps {added:.2%}, at {extra.mean() / 1e6:.1f} ± "
        f"{extra.std() / len(extra) ** 0.5 / 1e6:.1f} ms each; "
        f"by its own account {session.query.info.budgets[0].spent:.2%}"
    )
    yield Figure("Budget of 2%, GPT-2 small", 100 * (own + added), "% of the time", 2, detail=detail)


def hour(seconds=3600):
    with scratch() as folder:
        rows, session = record(folder / "hour", "2%", "hour", seconds, folder / "hour")
        for name in ("program", "optap"):
            sizes = [row[name] / 1e6 for row in rows]
            detail = "every 5 minutes: " + " ".join(f"{size:.0f}" for size in sizes)
            yield Figure(f"Memory of {name}, growth after 10 minutes", sizes[-1] - sizes[1], "MB", 10, detail=detail)
        detail = f"{session.steps['recorded'].sum():,} of {len(session.steps):,} steps recorded"
        yield Figure("Disk for an hour", size_on_disk(folder) / 1e6, "MB", detail=detail)
        yield Figure("Cost by optap's own account", 100 * session.query.info.budgets[0].spent, "%", 2)


if __name__ == "__main__":
    for figure in hour() if sys.argv[1:] == ["hour"] else measure(1):
        print(figure, flush=True)
