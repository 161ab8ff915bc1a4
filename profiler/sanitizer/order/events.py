"""The flags, barriers and signals among a program's records, and which of them belong together."""

from __future__ import annotations

import numpy as np

from optap.sanitizer import interfaces as mstx
from optap.sanitizer.arrays import first_of_each, number_distinct
from optap.sanitizer.interfaces import COMPARISONS, CROSS_SYNCS, PIPES
from optap.sanitizer.model.operands import ALL, S
from optap.sanitizer.model.program import KernelProgram
from optap.util.arrays import Flags

PIPE_FLAGS = (mstx.SET_FLAG, mstx.WAIT_FLAG)
CORE_FLAGS = (mstx.CROSS_CORE_SET_FLAG, mstx.CROSS_CORE_WAIT_FLAG)
SIGNALS = (mstx.SIGNAL_SET, mstx.SIGNAL_WAIT)
BARRIERS = (mstx.CROSS_CORE_BARRIER, mstx.CROSS_NPU_BARRIER)
SETS, WAITS = zip(PIPE_FLAGS, CROSS_SYNCS, CORE_FLAGS, SIGNALS, strict=True)

_SCALAR_UNIT = PIPES.index("S_CAL")


class SyncEvents:
    """Arrays are indexed by row. `rows` lists the events that count, by tick."""

    def __init__(self, program: KernelProgram) -> None:
        self._program = program
        self.source, self.target = (
            np.where(program[name] == _SCALAR_UNIT, S, program[name]) for name in ("on_pipe", "to_pipe")
        )
        has_pipe = program.is_kind(*CROSS_SYNCS, mstx.PIPE_BARRIER, mstx.SET_FLAG)
        pipe = np.where(program.is_kind(mstx.WAIT_FLAG), self.target, np.where(has_pipe, self.source, S))
        self.drains = program["drains"] | (pipe == ALL)
        self.pipe = np.where(pipe == ALL, S, pipe)
        self.channel = self._channels()
        counted = program.is_kind(*SETS, *WAITS, *BARRIERS, mstx.PIPE_BARRIER) & program.in_effect & self._well_formed()
        counted &= ~self._repeated_polls(counted)
        self.rows = program.row_by_tick[counted[program.row_by_tick]]

    def _well_formed(self) -> Flags:
        program = self._program
        is_real = np.array([*(pipe != "ALL" for pipe in PIPES), False])
        faults = {
            "names no single pipe": (self.pipe >= len(PIPES))
            | program.is_kind(*PIPE_FLAGS) & ~(is_real[self.source] & is_real[self.target]),
            "has an unknown comparison": program.is_kind(mstx.SIGNAL_WAIT)
            & (program["comparison"] >= len(COMPARISONS)),
        }
        program.bad += [(np.flatnonzero(faulty), reason) for reason, faulty in faults.items()]
        return np.asarray(~np.logical_or(*faults.values()))

    def _channels(self) -> np.ndarray:
        """A set and a wait can pair, and cores can meet at a barrier, only on one channel."""
        program = self._program
        setter = np.where(program.is_kind(mstx.CROSS_CORE_SET_FLAG), program["block"], program["peer"])
        awaited = np.where(program["cores"] == 0, program.cores_invited, program["cores"])
        # All the blocks of one device meet all those of another, however many each has.
        on_each = np.where(awaited == program.cores_invited, np.where(program["vector_only"], -1, 0), awaited)
        keys = {
            PIPE_FLAGS: (program.core, self.source, self.target, program["flag"]),
            CROSS_SYNCS: (program.group, program["address"], program["flag"]),
            CORE_FLAGS: (program.launch, setter, program["flag"]),
            SIGNALS: (program.process, program["address"]),
            (mstx.CROSS_CORE_BARRIER,): (program.launch, awaited),
            (mstx.CROSS_NPU_BARRIER,): (program.group, on_each, program["devices"]),
        }
        channels, taken = np.full(program.rows, -1), 0
        for kinds, columns in keys.items():
            rows = np.flatnonzero(program.is_kind(*kinds))
            channels[rows] = taken + number_distinct(*(column[rows] for column in columns))
            taken += len(rows)
        return channels

    def _repeated_polls(self, counted: Flags) -> Flags:
        """A polling wait repeats an earlier one until its core does something else with another core."""
        program = self._program
        repeated = counted & program["polls"] & program.is_kind(mstx.WAIT_CROSS_SYNC)
        if len(polls := np.flatnonzero(repeated)):
            since = program.latest(counted & ~repeated & ~program.is_kind(*PIPE_FLAGS, mstx.PIPE_BARRIER))[polls]
            repeated[polls[first_of_each(number_distinct(program.core[polls], self.channel[polls], since))]] = False
        return repeated

    def describe(self, row: int) -> str:
        """What it sets or waits for, in words."""
        program = self._program
        interface = mstx.BY_ID[int(program["kind"][row])]
        flag, address = program["flag"][row], int(program["address"][row]) % 2**64
        if interface in PIPE_FLAGS:
            return f"flag {flag} from {PIPES[self.source[row]]} to {PIPES[self.target[row]]}"
        if interface in CROSS_SYNCS:
            return f"flag {flag} at {address:#x}"
        if interface in CORE_FLAGS:
            return f"flag {flag} of block {program['block' if interface in SETS else 'peer'][row]}"
        if interface is mstx.SIGNAL_WAIT:
            return f"the signal at {address:#x} to be {COMPARISONS[program['comparison'][row]]} {program['value'][row]}"
        return f"the signal at {address:#x}" if interface in SIGNALS else "a barrier"
