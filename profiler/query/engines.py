"""Where the partitions of a snapshot are worked on: on this machine's threads, or on a Dask cluster."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from optap.errors import OptapError, describe

Item = TypeVar("Item")
Result = TypeVar("Result")
Merge = Callable[[Result, Result], Result]

# Each thread holds a partition in memory, so more cores must not mean ever more of them.
_MAX_THREADS = 4
_CONNECT_TIMEOUT_S = 10


class Engine(Protocol):
    def fold(self, work: Callable[[Item], Result], partitions: Sequence[Item], merge: Merge[Result]) -> Result:
        """Merges the results of at least one partition. `merge` must be associative, and leave its arguments alone."""


class Threads:
    def fold(self, work: Callable[[Item], Result], partitions: Sequence[Item], merge: Merge[Result]) -> Result:
        return work(partitions[0]) if len(partitions) == 1 else functools.reduce(merge, _in_order(work, partitions))


def _in_order(work: Callable[[Item], Result], partitions: Sequence[Item]) -> Iterator[Result]:
    """Unlike Executor.map, does not run ahead of the reader."""
    threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Result]] = deque()
        for partition in partitions:
            running.append(pool.submit(work, partition))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)


class DaskCluster:
    """Its workers need this version of optap, and must see the session at the same path."""

    def __init__(self, cluster: Any) -> None:
        """Takes a `distributed` client or cluster, or a scheduler's address."""
        try:
            import distributed
        except ImportError:
            raise OptapError("running on a cluster needs Dask: install optap with its `dask` extra") from None
        if not isinstance(cluster, str | distributed.Client) and not hasattr(cluster, "scheduler_address"):
            raise OptapError(f"cluster takes a Dask client, cluster or scheduler address, not {cluster!r}")
        self._cluster = cluster

    def __reduce__(self) -> tuple[type[Threads], tuple[()]]:
        return Threads, ()  # a partition that has reached a worker stays there

    def fold(self, work: Callable[[Item], Result], partitions: Sequence[Item], merge: Merge[Result]) -> Result:
        import dask.bag

        results = dask.bag.from_sequence(partitions, partition_size=1).map(work)
        with self._client() as client:
            result: Result = results.fold(merge).compute(scheduler=client)
        return result

    @contextmanager
    def _client(self) -> Iterator[Any]:
        from distributed import Client

        if isinstance(self._cluster, Client):
            yield self._cluster
            return
        try:
            client = Client(self._cluster, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise OptapError(f"cannot reach the Dask scheduler {self._cluster}: {describe(error)}") from None
        with client:
            yield client
