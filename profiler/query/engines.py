"""Where the pieces of a snapshot are worked on: on this machine's threads, or on a Dask cluster."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from optap.errors import OptapError, describe

Piece = TypeVar("Piece")
Result = TypeVar("Result")

# Each thread holds a piece in memory, so more cores must not mean ever more of them.
_MAX_THREADS = 4
_CONNECT_TIMEOUT_S = 10


class Engine(Protocol):
    def fold(
        self, work: Callable[[Piece], Result], pieces: Sequence[Piece], merge: Callable[[Result, Result], Result]
    ) -> Result:
        """Merges the results of at least one piece. `merge` must be associative, and leave its arguments alone."""


class Threads:
    def fold(
        self, work: Callable[[Piece], Result], pieces: Sequence[Piece], merge: Callable[[Result, Result], Result]
    ) -> Result:
        return work(pieces[0]) if len(pieces) == 1 else functools.reduce(merge, _in_order(work, pieces))


def _in_order(work: Callable[[Piece], Result], pieces: Sequence[Piece]) -> Iterator[Result]:
    """Unlike Executor.map, does not run ahead of the reader."""
    threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Result]] = deque()
        for piece in pieces:
            running.append(pool.submit(work, piece))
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
        return Threads, ()  # a piece that has reached a worker stays there

    def fold(
        self, work: Callable[[Piece], Result], pieces: Sequence[Piece], merge: Callable[[Result, Result], Result]
    ) -> Result:
        import dask.bag

        results = dask.bag.from_sequence(pieces, partition_size=1).map(work)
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
