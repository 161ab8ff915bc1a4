"""Memory, race and sync checks.

`recorder` turns a kernel's reports, laid out as in `interfaces`, into records. `checks` reads those into a `model`,
replays their `order`, applies the `rules`, and gives a verdict with its `findings`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from optap.errors import OptapError

# Each check's parts, with the kinds of finding that they give.
PARTS: dict[str, dict[str, tuple[str, ...]]] = {
    "host-memory": {
        "leak": ("leak",),
        "free": ("double_free", "invalid_free"),
        "use-after-free": ("use_after_free",),
        "copy-bounds": ("copy_out_of_bounds",),
    },
    "memory": {
        "bounds": ("out_of_bounds", "tensor_bounds"),
        "alignment": ("misaligned",),
        "unwritten": ("unwritten_read",),
        "overwrite": ("overwrite",),
        "unused": ("unused",),
    },
    "race": {"race": ("raw_race", "war_race", "waw_race")},
    "sync": {"flags": ("unpaired_flag", "redundant_flag"), "deadlock": ("deadlock",)},
}
CHECKS = tuple(PARTS)

# Tells a program which checks it is recorded for, separated by commas. Unset, it reports nothing.
SANITIZE_VARIABLE = "OPTAP_SANITIZE"

Names = str | Iterable[str] | None


def choose_parts(names: Names) -> set[str]:
    """A name is a check or a part of one, and after `no-` it is taken away. A string separates names with commas."""
    meanings = {part: {part} for parts in PARTS.values() for part in parts}
    meanings |= {check: set(parts) for check, parts in PARTS.items()}
    listed = [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names or CHECKS)
    for name in listed:
        if not isinstance(name, str) or name.removeprefix("no-") not in meanings:
            parts = ", ".join(name for name in meanings if name not in CHECKS)
            raise OptapError(f"no check is named {name!r}: choose from {', '.join(CHECKS)}, or their parts {parts}")
    added = [name for name in listed if name in meanings] or CHECKS
    chosen = {part for name in added for part in meanings[name]}
    chosen -= {part for name in listed if name not in meanings for part in meanings[name.removeprefix("no-")]}
    if not chosen:
        raise OptapError(f"{','.join(listed)} leaves nothing to check")
    return chosen


def choose_checks(names: Names) -> tuple[str, ...]:
    """The checks that have a chosen part. A session is recorded for whole checks."""
    chosen = choose_parts(names)
    return tuple(check for check, parts in PARTS.items() if chosen & set(parts))


def needs_cross_syncs(checks: Collection[str]) -> bool:
    """A session that is recorded for other checks leaves those records out."""
    return "race" in checks or "sync" in checks
