"""Records what Dynamo did with each function: compiled it, again and why, broke its graph, or gave up."""

from __future__ import annotations

import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any

from ..patching import Undo, wrap
from . import places
from .places import Place
from .reasons import break_reason, guard_reason
from .rows import or_without, record_row, stand_down

_MISSING = "graph breaks and recompilations"
_LIMIT = re.compile(r"recompile[ _]limit|cache_size_limit")
_GAVE_UP = "\n\n*** While handling this graph break, another graph break occurred: ***\n\n"


@dataclass
class _Compilation:
    region: str
    function: Place
    callers: list[Place] = field(default_factory=list)
    qualified_name: str = ""  # as stack samples have it
    failed_guard: str | None = None
    breaks: list[tuple[str, list[Place]]] = field(default_factory=list)  # the message and the traced stack
    failure: tuple[str, list[Place]] | None = None

    def record(self, start_ns: int, duration_ns: int, earlier: bool = False) -> None:
        def row(kind: str, reason: str | None, traced: list[Place], start_ns: int, duration_ns: int) -> None:
            record_row(
                "compilations",
                kind=kind,
                region=self.region,
                reason=reason,
                earlier=earlier,
                compiled_function=self.qualified_name or self.function.function,
                compiled_file=self.function.file,
                start_ns=start_ns,
                duration_ns=duration_ns,
                **places.columns(self.callers, traced or [self.function]),
            )

        guard = self.failed_guard and guard_reason(self.failed_guard)
        guarded = places.parse_stack((self.failed_guard or "").partition("\nUser stack trace:\n")[2])
        if self.failure and _LIMIT.search(self.failure[0].partition("\n")[0]):
            row("recompile_limit", guard, guarded, start_ns, duration_ns)
        elif self.failure:
            reasons = dict.fromkeys(map(break_reason, self.failure[0].split(_GAVE_UP)))
            row("fallback", "; ".join(reasons), self.failure[1], start_ns, duration_ns)
        else:
            row("recompile" if guard else "compile", guard, guarded, start_ns, duration_ns)
            for message, traced in self.breaks[-1:]:  # a graph ends once, and the others are of abandoned attempts
                row("graph_break", break_reason(message), traced, start_ns + duration_ns, 0)


def follow_compilations(convert_frame: ModuleType) -> Undo:
    undo, under_way = ExitStack(), threading.local()

    def compile_frame(compile: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        outer, start_ns, compilation = getattr(under_way, "compilation", None), time.monotonic_ns(), None
        with or_without(_MISSING):
            known = len(_all_breaks())
            compilation = _Compilation(str(keywords["compile_id"]), _place_of(arguments[0]), places.running_stack())
            compilation.qualified_name = places.function_name(getattr(arguments[0], "co_qualname", ""))
        if not compilation:
            return compile(*arguments, **keywords)
        under_way.compilation = compilation
        try:
            return compile(*arguments, **keywords)
        except Exception as error:
            with or_without(_MISSING):
                compilation.failure = _describe(error)
            raise
        finally:
            under_way.compilation = outer
            with or_without(_MISSING):
                compilation.breaks = compilation.breaks or [*map(_describe_break, _all_breaks()[known:])]
                compilation.record(start_ns, time.monotonic_ns() - start_ns)

    def note_guards(find_reasons: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        reasons = find_reasons(*arguments, **keywords)
        if compilation := getattr(under_way, "compilation", None):
            with or_without(_MISSING):
                compilation.failed_guard = reasons[0] if reasons else "unknown"  # of the version that ran last
        return reasons

    def note_break(log: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
        """Knows more than Dynamo's list does, where a release has it."""
        log(*arguments, **keywords)
        if (compilation := getattr(under_way, "compilation", None)) and "exc" in keywords:
            with or_without(_MISSING):
                compilation.breaks.append(_describe(keywords["exc"]))

    if not hasattr(convert_frame, "_compile"):
        stand_down(_MISSING)
    with or_without(_MISSING):
        _record_earlier()
    translator = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "InstructionTranslatorBase", None)
    undo.callback(wrap(convert_frame, "_compile", compile_frame))
    for name in ("get_and_maybe_log_recompilation_reasons", "get_and_maybe_log_recompilation_reason"):  # by release
        undo.callback(wrap(convert_frame, name, note_guards))
    undo.callback(wrap(translator, "log_graph_break", note_break))
    return undo.close


def record_backward(region: str, start_ns: int) -> None:
    """A backward pass is compiled when it first runs."""
    with or_without(_MISSING):
        times = {"start_ns": start_ns, "duration_ns": time.monotonic_ns() - start_ns}
        record_row("compilations", kind="backward", region=region, earlier=False, **times)


def _record_earlier() -> None:
    """Before a `profile` block. Dynamo keeps the figures of its last 64 compilations, and a list of its breaks."""
    now_ns, breaks = time.monotonic_ns(), [*map(_describe_break, _all_breaks())]
    kept = [each for each in sys.modules["torch._dynamo.utils"].get_compilation_metrics() if hasattr(each, "co_name")]
    # One that is refused for the limit has only the number of its function.
    functions = {_number(each): each for each in kept if each.co_name}
    found = []
    for metrics in reversed([each for each in kept if each.co_name or (each.fail_type and _number(each) in functions)]):
        code = functions[_number(metrics)]
        function = Place(code.co_filename, code.co_firstlineno, places.function_name(code.co_name))
        found.append(compilation := _Compilation(str(metrics.compile_id), function))
        compilation.failed_guard = getattr(metrics, "recompile_reason", None)
        if metrics.fail_type:
            file, line = metrics.fail_user_frame_filename, metrics.fail_user_frame_lineno
            message = metrics.fail_reason if _is_refusal(metrics.fail_type) else metrics.fail_type
            compilation.failure = (message, [Place(file, line, function.function)] if file == function.file else [])
        elif breaks and _ends(metrics, function, *breaks[-1]):
            compilation.breaks.append(breaks.pop())
    for compilation in reversed(found):
        compilation.record(now_ns, 0, earlier=True)


def _number(metrics: Any) -> str:
    return str(metrics.compile_id).rpartition("/")[0]


def _ends(metrics: Any, function: Place, message: str, traced: list[Place]) -> bool:
    """Whether a break ended this graph. Dynamo starts again when it finds one, unless that is a branch."""
    if not traced or (traced[0].file, traced[0].function) != (function.file, function.function):
        return False
    if message.startswith("generic_jump"):  # what follows the branch begins at its line
        return function.line < traced[0].line or function.function == metrics.co_name
    return any(reason == message or message == "step_unsupported" for reason in metrics.restart_reasons or ())


def _all_breaks() -> list[Any]:
    breaks: list[Any] = sys.modules["torch._dynamo.utils"].graph_break_reasons
    return breaks


def _describe_break(found: Any) -> tuple[str, list[Place]]:
    return found.reason, places.of_summaries(found.user_stack)


def _describe(error: Exception) -> tuple[str, list[Place]]:
    """The message of any error but Dynamo's own refusal may hold anything."""
    names = [kind.__name__ for kind in type(error).__mro__]
    message = str(getattr(error, "msg", error)) if any(map(_is_refusal, names)) else names[0]
    return message, places.of_summaries(getattr(error, "real_stack", None) or ())


def _is_refusal(error_type: str) -> bool:
    return error_type in ("Unsupported", "RecompileLimitExceeded", "CacheLimitExceeded")


def _place_of(code: CodeType) -> Place:
    return Place(code.co_filename, code.co_firstlineno, places.function_name(code.co_name))
