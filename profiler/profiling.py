"""optap.profile(): records a block of the calling program.

The pipeline runs in a helper process, as it does under `optap run`. There it cannot hold this
program's GIL or trouble its event loop, and it outlives a crash.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast

from optap.errors import OptapError, OptapWarning
from optap.markers import adopt_settings
from optap.plugins import Options, discovery
from optap.query.filters import Filter
from optap.query.query import Query
from optap.recording.channel import Channel
from optap.recording.plan import SESSION_VARIABLE
from optap.session import Session
from optap.store.metadata import SessionInfo
from optap.store.scratch import ScratchFolder
from optap.store.snapshot import Snapshot
from optap.transport.status import has_device_work_until
from optap.util.text import plural

_JOIN_TIMEOUT_S = 60
_JOIN_POLL_S = 0.05

# So that a block which joins another can keep its temporary folder alive.
_scratch_folders: weakref.WeakValueDictionary[str, ScratchFolder] = weakref.WeakValueDictionary()


@contextmanager
def profile(
    output: str | os.PathLike[str] | None = None,
    *,
    shapes: bool = True,
    stacks: bool = False,
    sample_rate: float = Options.sample_rate,
    sanitize: bool = False,
) -> Iterator[Session]:
    """Records the block, and any process started in it. The session is readable after the block.

    It is kept in the folder `output`, or else in a temporary one for as long as the session object lives.
    Under `optap run` or another `profile()`, it is that session narrowed to the block, and the
    arguments are not used.
    """
    opener: list[Callable[[], Query]] = []

    def open_query() -> Query:
        if not opener:
            raise OptapError("the session is readable after its `with optap.profile()` block")
        return opener[0]()

    session = Session(open_query)
    adopt_settings()
    if SESSION_VARIABLE in os.environ:
        folder, began_ns = os.environ[SESSION_VARIABLE], time.time_ns()
        joined = _scratch_folders.get(folder) or (Path(folder) if folder else None)
        try:
            yield session
        finally:
            span = (began_ns, time.time_ns())
            opener.append(lambda: _joined_query(joined, span))
        return

    location = ScratchFolder() if output is None else Path(output).absolute()
    directory = location if isinstance(location, Path) else location.path
    if isinstance(location, ScratchFolder):
        _scratch_folders[str(directory)] = location
    older_children = sys.modules["multiprocessing"].active_children() if "multiprocessing" in sys.modules else []
    with ExitStack() as stack:
        options = Options(shapes=shapes, stacks=stacks, sample_rate=sample_rate, sanitize=sanitize, parent=os.getpid())
        environment = stack.enter_context(_helper(directory, options))
        stack.callback(opener.append, lambda: Query.open(location))
        stack.enter_context(_exported(environment))
        for collector in discovery.collectors():
            stack.enter_context(collector.attach(options))
        yield session
    for warning in _shortcomings(Snapshot(directory).info, len(older_children)):
        warnings.warn(warning, OptapWarning, stacklevel=3)


def _shortcomings(info: SessionInfo, older_children: int) -> Iterator[str]:
    yield from info.all_warnings
    if info.dropped:
        yield f"{plural(info.dropped, 'record')} dropped"
    if info.invalid:
        yield f"{plural(info.invalid, 'record')} with impossible times left out"
    if info.interrupted or not info.has_ended:
        yield "the session is unfinished: a profiled process or the recording process was killed"
    if older_children:
        yield f"not recorded: {plural(older_children, 'child process')} started before the block; use `optap run`"


@contextmanager
def _helper(directory: Path, options: Options) -> Iterator[dict[str, str]]:
    """Yields the variables that make a process record. The protocol's other half is profiler/recording/helper.py."""
    owner, (ours, theirs) = os.getpid(), socket.socketpair()
    with theirs:
        # -P, so that no file in the working directory shadows a module; its own session, so Ctrl-C spares it.
        helper = subprocess.Popen(
            [sys.executable, "-P", "-m", "optap.recording.helper", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    channel = Channel(ours)
    try:
        channel.send(directory=str(directory), options=vars(options), command=sys.argv)
        reply = channel.receive() or {"error": "the recording process did not start"}
        if reply["error"]:
            raise OptapError(reply["error"])
        yield cast(dict[str, str], reply["environment"])
    finally:
        if os.getpid() == owner:  # a forked child leaves the block too, and must not end the session
            channel.send(ended=True)
            channel.close()
            helper.wait()


@contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _joined_query(folder: Path | ScratchFolder | None, span: tuple[int, int]) -> Query:
    if folder is None:
        raise OptapError("a daemon stores this session: load it from the daemon's store")
    deadline = time.monotonic() + _JOIN_TIMEOUT_S
    while time.monotonic() < deadline:
        snapshot = Snapshot(folder)
        statuses = [producer.status for producer in snapshot.info.producers.values()]
        if statuses and all(has_device_work_until(status, span[1]) for status in statuses):
            if any(status.collected_until_ns < span[1] for status in statuses):
                warnings.warn("the session that this block joined ended before the block did", OptapWarning, 1)
            if any(status.paused or status.budget or status.switched_ns > span[0] for status in statuses):
                warnings.warn("this block joined a job that pauses, and has only what was captured", OptapWarning, 1)
            return Query(snapshot, Filter(span=span))
        time.sleep(_JOIN_POLL_S)
    raise OptapError(f"the block's records have not reached {snapshot.directory}: is optap still running?")
