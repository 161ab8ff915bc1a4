"""The optap command: its subcommands, and the one place where errors become exit statuses."""

from __future__ import annotations

import gc
import os
import re
import resource
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import click

from optap.errors import OptapError, describe
from optap.recording import LAUNCHER_VARIABLE
from optap.sinks.terminal.messages import say

BAD_INPUT = 2
_INTERRUPTED = 130
_M_ARENA_MAX = -8
_NO_MEMORY = "out of memory: give optap more, or take a part of the session with --steps, --ranks or --time"
# How threads, the loader, Arrow and zstd fail when the address space is full.
_NO_ROOM = re.compile(
    "can't start new thread|Failed to launch worker thread|failed to map segment|cannot map zero-fill pages"
    "|[Cc]annot allocate memory|bad_alloc|not enough memory"
)
# Said here rather than taken from each command, so that --help imports none of them.
_SECTIONS = {
    "Make a session": {
        "run": "Profile a command and its child processes.",
        "attach": "Record a Python program that is already running.",
        "simulate": "Run a workload, or re-cost a session, on a simulated device.",
        "import": "Make a session from other profilers' files, or from spools.",
    },
    "Read one": {
        "explain": "Say why a step takes as long as it does, down to the line.",
        "report": "Summarize it as a table, CSV, JSON or an HTML page.",
        "advise": "Say what to change, ranked by the time it could save.",
        "whatif": "Predict the step's length after a change.",
        "diff": "Show what got slower or faster between two.",
        "check": "Find memory faults, races and deadlocks.",
        "sql": "Run a SQL query on its frames.",
        "export": "Write a timeline for Perfetto, or CSV files.",
    },
    "Leave it on": {
        "daemon": "Store every session that jobs report.",
        "top": "Watch running jobs, and name the rank behind a hang.",
        "capture": "Record for some seconds in jobs that are paused.",
        "sessions": "List the sessions in a store.",
    },
    "This machine": {
        "devices": "List the device catalog, or resolve one device's identity.",
        "fit": "Fit a device of the catalog to your own traces of it.",
        "doctor": "Say what can be hooked here, and what to do where it cannot.",
    },
}


def _tune_for_reading() -> None:
    """Not for a command that starts a program, which would inherit these variables."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # it would start a spinning thread per core
    # Allocators reserve a gigabyte that they never use, which counts under `ulimit -v`.
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        import ctypes

        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        with suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class _Commands(click.Group):
    """Imports only the command that is asked for: `optap.cli.commands.NAME` holds it under the same name."""

    def list_commands(self, _context: click.Context) -> list[str]:
        return [name for names in _SECTIONS.values() for name in names]

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in self.list_commands(context):
            return None
        if name in _SECTIONS["Read one"] or name == "import":
            _tune_for_reading()
        identifier = "import_" if name == "import" else name
        command: click.Command = getattr(import_module(f"optap.cli.commands.{identifier}"), identifier)
        return command

    def resolve_command(
        self, context: click.Context, words: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, names = words[0], self.list_commands(context)
        if name not in names and not name.startswith("-") and not context.resilient_parsing:
            from difflib import get_close_matches

            hint = next((f"did you mean {close}?" for close in get_close_matches(name, names)), "see optap --help")
            raise click.UsageError(f"there is no command {name!r}: {hint}")
        return super().resolve_command(context, words)

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        for title, summaries in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:8}", summary) for name, summary in summaries.items()])


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="""\b
For tab completion, put this in ~/.bashrc (zsh_source for zsh):
eval "$(_OPTAP_COMPLETE=bash_source optap)"
""",
)
@click.version_option(package_name="optap", message="optap %(version)s")
def optap() -> None:
    """Profile the operators and kernels of an unmodified program.

    \b
    optap run -o run1 -- python train.py
    optap advise run1
    optap report run1 --format html -o report.html
    """


def main() -> None:
    if LAUNCHER_VARIABLE in os.environ:  # so that `killall optap` finds this process
        with suppress(OSError):
            Path("/proc/self/comm").write_text("optap")
    try:
        status = optap.main(prog_name="optap", standalone_mode=False)
        if sys.stdout:
            sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = BAD_INPUT
    except click.ClickException as error:
        say(" ".join(error.format_message().split()))
        status = BAD_INPUT
    except OptapError as error:
        say(_NO_MEMORY if _is_out_of_memory(error) else str(error))
        status = BAD_INPUT
    except BrokenPipeError:  # as in `optap report run1 | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except OSError as error:
        cause = _NO_MEMORY if _is_out_of_memory(error) else describe(error)
        say(f"{error.filename}: {cause}" if error.filename else cause)
        status = BAD_INPUT
    except click.Abort:
        status = _INTERRUPTED
    except Exception as error:
        if not _is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # even saying so takes memory
        say(_NO_MEMORY)
        status = BAD_INPUT
    gc.freeze()  # on its way out, Python would look through all of pandas for garbage, several times
    sys.exit(status)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Also where it was taken for something else, such as a damaged file or a library that cannot be imported."""
    while error:
        if isinstance(error, MemoryError) or (not isinstance(error, OptapError) and _NO_ROOM.search(str(error))):
            return True
        error = error.__cause__ or error.__context__
    return False
