"""The tables, the verdict and the advice that end a run."""

from __future__ import annotations

import shlex
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import pandas as pd

from optap.advice.advisor import advice_on
from optap.advice.examination import AT_EXIT, Examination
from optap.analysis.caveats import warnings_noted
from optap.analysis.running_totals import RunningTotals
from optap.analysis.sampling import scaling_note
from optap.analysis.summaries import has_ops
from optap.errors import OptapError
from optap.query.query import Query
from optap.reports.explanation import explanation_of
from optap.reports.kernels import KERNEL
from optap.reports.ops import OP
from optap.reports.prediction import PREDICTION
from optap.sinks.terminal.advice import write_top_advice
from optap.sinks.terminal.explanation import write_verdict
from optap.sinks.terminal.messages import say
from optap.sinks.terminal.table import write_table

_OPS_SHOWN, _KERNELS_SHOWN, _FINDINGS_SHOWN, _RANKS_SHOWN = 12, 5, 1, 8


def show_totals(totals: RunningTotals) -> None:
    _show_tables(totals.ops.frame(), totals.kernels.frame())


def show_estimates(directory: Path) -> None:
    """Under a budget the totals must be scaled, and there are few rows to read."""
    with suppress(OptapError), warnings.catch_warnings(action="ignore"):
        query = Query.open(directory)
        _show_tables(ops := OP.run(query), KERNEL.run(query))
        say(f"sampled under a budget: {scaling_note(ops) or 'these are the recorded totals'}")


def _show_tables(ops: pd.DataFrame, kernels: pd.DataFrame) -> None:
    with suppress(OSError, ValueError, AttributeError, SystemExit):  # stderr may be closed or gone
        if has_ops(ops):
            sys.stderr.write("\n")
            write_table(OP.table(ops), sys.stderr, limit=_OPS_SHOWN, noun="op")
        if len(kernels):
            sys.stderr.write("\n")
            write_table(KERNEL.table(kernels), sys.stderr, limit=_KERNELS_SHOWN, noun="kernel")
        if len(ops):
            sys.stderr.write("\n")


def show_verdict_and_advice(directory: Path, least_ns: int) -> None:
    """Says no more if it fails, since the run itself has not: `optap explain` and `optap advise` show the error."""
    with suppress(Exception, KeyboardInterrupt, SystemExit), warnings.catch_warnings(action="ignore"):
        examination, session = Examination(Query.open(directory), AT_EXIT), shlex.quote(str(directory))
        explained = explanation_of(examination)
        if explained.rows.attrs["examined_ns"] <= least_ns:
            return
        sys.stderr.write("\n")
        write_verdict(explained, sys.stderr, f"optap explain {session}")
        if len(advice := advice_on(examination)):
            write_top_advice(advice, sys.stderr, _FINDINGS_SHOWN, f"optap advise {session}")


def show_prediction(directory: Path) -> None:
    """Says no more if it fails: `optap report --by prediction` shows the error."""
    with suppress(Exception, KeyboardInterrupt, SystemExit):
        with warnings_noted() as notes:
            rows = PREDICTION.run(Query.open(directory))
        sys.stderr.write("\n")
        write_table(PREDICTION.table(rows), sys.stderr, limit=_RANKS_SHOWN, noun="rank")
        for note in notes:
            say(note)
