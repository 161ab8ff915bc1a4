"""The %%optap cell magic, which `%load_ext optap` adds."""

from __future__ import annotations

import ast
import keyword
import shlex
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser
from IPython.display import display

from optap.errors import OptapError
from optap.plugins import Options


def load_ipython_extension(shell: Any) -> None:
    def optap(line: str, cell: str) -> object:
        """Record a cell, and show a summary of its session.

        %%optap [NAME] [-o DIR] [--no-shapes] [--stacks] [--sample-rate HZ] [--quiet]

        NAME              The variable that gets the session, even if the cell fails. By default, `session`.
        -o DIR            Keep the session in this new or empty folder.
        --no-shapes       Do not record the ops' inputs.
        --stacks          Record the Python line and module that called each op.
        --sample-rate HZ  Python stack samples a second: 100 unless given, 0 for none.
        --quiet           Show no summary.
        """
        return _record(shell, _parse(line), _compiled(shell, cell))

    shell.register_magic_function(optap, "cell")


def _parse(line: str) -> Any:
    parser = MagicArgumentParser("%%optap")
    parser.add_argument("name", nargs="?", default="session")
    parser.add_argument("-o", "--output")
    parser.add_argument("--sample-rate", type=float, default=Options.sample_rate)
    for flag in ("--no-shapes", "--stacks", "--quiet"):
        parser.add_argument(flag, action="store_true")
    try:
        arguments = parser.parse_args(shlex.split(line, comments=True))
    except ValueError as error:
        raise UsageError(f"%%optap {line}: {error}") from None
    if not arguments.name.isidentifier() or keyword.iskeyword(arguments.name):
        raise UsageError(f"{arguments.name!r} cannot name a variable")
    return arguments


def _compiled(shell: Any, cell: str) -> Callable[[], object]:
    """Compiled before recording starts. As in any cell, a last expression gives the value."""
    source = shell.transform_cell(cell)
    file = shell.compile.cache(source)  # so that tracebacks show the lines
    module = shell.transform_ast(shell.compile.ast_parse(source, file))
    has_value = module.body and isinstance(module.body[-1], ast.Expr) and not source.rstrip().endswith(";")
    last = shell.compile(ast.Expression(module.body.pop().value), file, "eval") if has_value else "None"
    statements = shell.compile(module, file, "exec")

    def run() -> object:
        exec(statements, shell.user_global_ns, shell.user_ns)
        return eval(last, shell.user_global_ns, shell.user_ns)

    return run


def _record(shell: Any, arguments: Any, run: Callable[[], object]) -> object:
    from optap.profiling import profile

    session = None
    options = {"shapes": not arguments.no_shapes, "stacks": arguments.stacks, "sample_rate": arguments.sample_rate}
    try:
        with profile(arguments.output, **options) as session:
            value = run()
    except OptapError as error:
        if session is None:  # not the cell's own error
            raise UsageError(str(error)) from None
        raise
    finally:
        if session is not None:
            shell.user_ns[arguments.name] = session
    if not arguments.quiet:
        display(session)
    return value
