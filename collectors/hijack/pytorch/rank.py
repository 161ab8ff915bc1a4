"""Learns the rank from torch.distributed, for launchers such as mp.spawn that set no variable."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from .patching import Undo, load_core, wrap

# A variable, so that this rank's loader workers have it too.
_RANK_VARIABLE = "OPTAP_RANK"


def follow_default_group() -> Undo:
    c10d, core = sys.modules.get("torch.distributed.distributed_c10d"), load_core()
    if c10d is None:
        return lambda: None

    def note_rank(group: Any) -> None:
        if hasattr(group, "rank"):
            os.environ[_RANK_VARIABLE] = str(group.rank())
            core.optap_reread_rank()

    def update_and_note_rank(update: Callable[[Any], None], group: Any) -> None:
        update(group)
        note_rank(group)

    def undo() -> None:
        unwrap()
        os.environ.pop(_RANK_VARIABLE, None)

    unwrap = wrap(c10d, "_update_default_pg", update_and_note_rank)
    note_rank(c10d.GroupMember.WORLD)
    return undo
