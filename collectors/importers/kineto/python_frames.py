"""The names of the Python frames in a trace recorded `with_stack`."""

import re
import sys

MODULE = "nn.Module: "
FUNCTION = re.compile(r"(?P<file>.+)\((?P<line>[0-9]{1,9})\): [^()]*", re.DOTALL)
# The profiler writes a file's path from its entry in sys.path on.
_FOREIGN = re.compile(r"(^|/)(torch|torchinductor_[^/]*)/|^<(frozen |eval_with_key>)")


def is_source(frame_name: str) -> bool:
    """Whether a Python frame is a module's call, or a function of the user's."""
    if not (function := FUNCTION.fullmatch(frame_name)):
        return frame_name.startswith(MODULE)
    package = function["file"].partition("/")[0].removesuffix(".py")
    return package not in sys.stdlib_module_names and not _FOREIGN.search(function["file"])
