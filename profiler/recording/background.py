"""Runs the pipeline on a thread of its own, which leaves the main thread free to wait for the program's end."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from optap.plugins import Collector, Options
from optap.recording.plan import SESSION_VARIABLE, Ending, Outcome, Plan, describe_failure
from optap.recording.tuning import loading_modules, tune_own_process
from optap.store.manifest import create_session

_REMEMBERED = 100


def prepare_session(
    stack: ExitStack, plan: Plan, kinds: Sequence[type[Collector]], options: Options, environment: dict[str, str]
) -> list[Collector]:
    """Makes the session's folder, and edits `environment` so that a process records. `stack` closes the collectors."""
    collectors = [stack.enter_context(closing(kind(options))) for kind in kinds]
    environment[SESSION_VARIABLE] = str(plan.directory.absolute()) if plan.directory else ""
    for collector in collectors:
        collector.prepare(environment)
    if plan.directory:
        create_session(plan.directory, plan.session)
    return collectors


class BackgroundRecording:
    def __init__(self, plan: Plan, collectors: Sequence[Collector], warn: Callable[[str], None]) -> None:
        self.ending = Ending()
        self.failure: str | None = None
        self.said: deque[str] = deque(maxlen=_REMEMBERED)
        self._outcome: Outcome | None = None

        def warn_and_remember(message: str) -> None:
            warn(message)
            self.said.append(message)

        arguments = (plan, collectors, warn_and_remember)
        self._thread = threading.Thread(target=self._record, args=arguments, name="optap-pipeline")
        self._thread.start()

    def preload(self, importing: Callable[[], object]) -> None:
        """Imports what the end will need while the program still runs."""

        def load() -> None:
            self.ending.ready.wait()
            if not self.ending.reached.is_set():
                with suppress(Exception), loading_modules():  # it fails again where it is needed, and is reported there
                    importing()

        threading.Thread(target=load, name="optap-preload", daemon=True).start()

    def finish(self, exit_status: int | None = None, *, interrupted: bool = False) -> Outcome | None:
        """None if the pipeline failed, which it has already said."""
        self.ending.reach(exit_status, interrupted=interrupted)
        self._thread.join()
        return self._outcome

    def _record(self, plan: Plan, collectors: Sequence[Collector], warn: Callable[[str], None]) -> None:
        try:
            tune_own_process()
            with loading_modules():  # here, so that the program starts while they load
                from optap.recording.direct import store_directly
            if self.ending.reached.is_set() and plan.directory and not plan.broker:
                self._outcome = store_directly(plan, collectors, self.ending, warn)
                return
            with loading_modules():
                import asyncio

                import pandas  # noqa: F401  # or Arrow would load it amid the first records, and hold them up

                from optap.recording.pipeline import record
            self._outcome = asyncio.run(record(plan, collectors, self.ending, warn))
        except Exception as error:  # whatever it was, the program must run on
            self.failure = describe_failure(error)
            warn(self.failure)
            for collector in collectors:  # so that the probes stand down
                collector.close()
        finally:
            self.ending.ready.set()
