"""Settings that make optap's own process disturb the program beside it less."""

import ctypes
import gc
import logging
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


@contextmanager
def loading_modules() -> Iterator[None]:
    """What imports make lives for ever, so looking through it for garbage, then or later, only takes time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def tune_own_process() -> None:
    """Call after the program has its environment, and before numpy or Arrow loads."""
    # OpenBLAS would start a spinning thread per core, and optap does no linear algebra.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Every batch needs the same buffers again. Handing them back to the kernel in between costs a page fault each.
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_ARENA_MAX, 1)  # threads take turns at the stages, and each arena would grow to the peak of all
    # aiomqtt leaves futures behind when a connection drops, and asyncio would log them on the program's terminal.
    logging.getLogger("asyncio").disabled = True
    # Each profiled process's ring takes two descriptors.
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A batch thread does not preempt on waking, so it will not stall one thread of an OpenMP team.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
