"""A diagnosis in words. They still hold the program's own names, so whoever shows them makes them printable."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable

from optap.monitor.hangs import ENDED, JobDiagnosis, RankDiagnosis
from optap.transport.health import ThreadStack
from optap.util.text import number_runs, plural

_MOST_GROUPS = 4  # of each role
_MOST_RUNS = 6
_WAITS = {
    "sleep": "sleeping",
    "lock": "waiting for a lock",
    "file": "waiting for a file",
    "pipe": "waiting for a pipe",
    "socket": "waiting for a socket",
    "poll": "waiting in poll",
    "child": "waiting for a child process",
    "": "blocked",
}


def in_words(diagnosis: JobDiagnosis) -> list[str]:
    """A headline, then a line for each group of ranks in the same situation, culprits first. Empty if all is well.

    The lines of a group's stacks follow it, and begin with spaces.
    """
    culprits, victims = diagnosis.with_role("culprit"), diagnosis.with_role("victim")
    lost = [rank for rank in diagnosis.with_role("") if rank.state in ("died", "silent")]
    lines = [line for ranks in (culprits, victims, lost) for line in _by_situation(ranks)]
    headline = _headline(diagnosis, culprits, victims, lost)
    if diagnosis.silent_ns:
        silence = f"nothing heard for {span(diagnosis.silent_ns)}"
        if not lines:
            return [f"{silence}; until then:", *_by_situation(diagnosis.ranks)] if diagnosis.ranks else [silence]
        headline = f"{silence}; until then, {headline}"
    return [headline, *lines] if lines else []


def place(rank: RankDiagnosis) -> str:
    """Where a rank is, in a few words."""
    health = rank.health
    if rank.activity == "waiting":
        host_side = (
            f" (its host is in {health.inside})" if health.inside and health.awaiting not in health.inside else ""
        )
        return f"in {health.awaiting}{host_side}"
    region = f" within {health.region}" if health.region else ""
    if health.inside:
        return f"in {health.inside}{region}"
    after = f"after {health.last}" if health.last else ""
    if rank.activity == "running" or (health.stacks and not health.last):
        return f"{after}{region}".strip() or "in Python" * bool(health.stacks)
    return f"outside any op{region}" + (f", {after}" if after else "")


def span(nanoseconds: int) -> str:
    seconds = nanoseconds // 10**9
    for size, unit, part, smaller in ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        if seconds >= size:
            return f"{seconds // size} {unit} {seconds % size // part} {smaller}"
    return f"{seconds} s"


def clock(epoch_ns: int) -> str:
    moment = time.localtime(epoch_ns // 10**9)
    return time.strftime("%H:%M:%S" if moment[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M:%S", moment)


def _headline(
    diagnosis: JobDiagnosis, culprits: list[RankDiagnosis], victims: list[RankDiagnosis], lost: list[RankDiagnosis]
) -> str:
    is_past = diagnosis.state in ENDED or bool(diagnosis.silent_ns)
    if victims:
        verb = "waited" if is_past else "waits" if len(victims) == 1 else "wait"
        if culprits:
            what = f"{_names(victims)} {verb} for {_names(culprits)}"
        elif len({rank.health.awaiting for rank in victims}) > 1:
            what = f"all ranks {verb}, in different collectives"
        else:
            what = f"{_names(victims)} {verb}, and no rank is known to be missing"
    elif stopped := [rank for rank in culprits if rank.state != "died" or rank.activity == "stalled"]:
        what = f"{_names(stopped)} stopped advancing"
    elif culprits:
        return f"{_names(culprits)} died{' first' if any(rank.state == 'died' for rank in lost) else ''}"
    else:
        return f"nothing heard from {_names(lost)}"
    return f"{'hang' if diagnosis.hung else 'no hang so far' if not is_past else 'held up'}: {what}"


def _by_situation(ranks: list[RankDiagnosis]) -> list[str]:
    groups = defaultdict(list)
    for rank in ranks:
        where = frozenset((stack.kind, stack.frames) for stack in rank.health.stacks)
        groups[rank.state, rank.activity, place(rank), where].append(rank)
    ordered = sorted(groups.values(), key=lambda group: (len(group), group[0].since_ns))  # the odd one out first
    lines = []
    for group in ordered[:_MOST_GROUPS]:
        stacks = group[0].health.stacks if group[0].activity != "running" else []
        shown = stacks[:1] if group[0].role == "victim" else stacks  # its other threads are not the reason
        lines += [_situation(group), *(line for stack in shown for line in stack_lines(stack, len(group) == 1))]
    if rest := sum(map(len, ordered[_MOST_GROUPS:])):
        lines.append(f"{plural(rest, 'more rank')} elsewhere")
    return lines


def _situation(group: list[RankDiagnosis]) -> str:
    rank = min(group, key=lambda each: each.since_ns)
    health = rank.health
    hosts = {each.host for each in group}
    details = [*(hosts if len(hosts) == 1 else []), f"pid {health.pid}" if len(group) == 1 and health.pid else ""]
    who = _names(group) + (f" ({', '.join(filter(None, details))})" if any(details) else "")
    step = "" if health.step is None else f", in step {health.step + 1}"
    lasting_ns = health.awaiting_ns if rank.activity == "waiting" else health.idle_ns
    doing = {"slow": "quiet", "running": "at work"}.get(rank.activity, rank.activity)
    if rank.activity != "running":
        doing += f" for {span(lasting_ns)}, since {clock(max(0, rank.as_of_ns - lasting_ns))},"
    where = f"{doing} {place(rank)}".strip() + step
    if rank.state == "exited" and rank.role != "victim":
        return f"{who}: exited at {clock(rank.as_of_ns)}"
    if rank.state in ("died", "exited"):
        return f"{who}: {rank.state} at {clock(rank.as_of_ns)}, {where}"
    if rank.state == "silent":
        return f"{who}: no status for {span(rank.silent_ns)}, so its host, its network or its optap is down"
    return f"{who}: not recording" if rank.state == "paused" else f"{who}: {where}"


def stack_lines(stack: ThreadStack, with_number: bool) -> list[str]:
    if stack.kind == "main" or stack.count > 1:
        who = "main thread" if stack.kind == "main" else plural(stack.count, stack.kind)
    else:
        who = f"{stack.kind} {stack.tid}" if with_number else f"a {stack.kind}"
    waiting = _WAITS.get(stack.blocked_in, f"blocked in {stack.blocked_in}")
    doing = {"blocked": waiting, "gil": "waiting for the GIL"}.get(stack.state, stack.state)
    return [f"  {who}, {doing}:", *(f"    {file}:{line} in {function}" for file, line, function in stack.frames)]


def _names(ranks: Iterable[RankDiagnosis]) -> str:
    """Such as "ranks 0, 2-7"."""
    runs = number_runs(rank.health.rank_id for rank in ranks)
    listed, more = ", ".join([*runs][:_MOST_RUNS]), sum([*runs.values()][_MOST_RUNS:])
    return f"rank{'s' * (sum(runs.values()) > 1)} {listed}" + (f" and {more} more" if more else "")
