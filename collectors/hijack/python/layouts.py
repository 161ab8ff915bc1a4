"""Where CPython keeps what the sampler reads, so that it needs neither the program's headers nor its help."""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

_ABSENT = -1
# From 3.13, _PyRuntime begins with a table of offsets. These are: free-threaded, first interpreter, first thread.
_DEBUG_OFFSETS = struct.Struct("16xQ16xQ24xQ")


class Layout(NamedTuple):
    """Offsets in a 64-bit build, in the order of `struct layout`. A test checks them in each version's headers."""

    minor: int
    main_interpreter: int  # in _PyRuntime
    runtime_gil: int  # the GIL lies in _PyRuntime,
    interpreter_gil: int  # or the interpreter points to it
    gil_holder: int
    first_thread: int  # in the interpreter
    thread_cframe: int  # where there is one, `thread_frame` is an offset in that
    thread_frame: int
    thread_pthread: int
    thread_tid: int
    thread_number: int
    frame_caller: int
    frame_code: int
    frame_instruction: int  # a pointer where there is `code_bytecode`, and otherwise an index
    frame_owner: int
    frame_copy: int  # free-threaded: which of `code_copies` of the bytecode it runs
    code_flags: int
    code_first_line: int
    code_file: int
    code_name: int
    code_lines: int
    code_bytecode: int
    code_copies: int
    object_size: int
    text_kind_bit: int
    ascii_size: int  # of a string's header
    text_size: int


_3_9 = Layout(
    minor=9, main_interpreter=40, runtime_gil=352, interpreter_gil=_ABSENT, gil_holder=8, first_thread=8,
    thread_cframe=_ABSENT, thread_frame=24, thread_pthread=176, thread_tid=_ABSENT, thread_number=256,
    frame_caller=24, frame_code=32, frame_instruction=104, frame_owner=_ABSENT, frame_copy=_ABSENT,
    code_flags=36, code_first_line=40, code_file=104, code_name=112, code_lines=120,
    code_bytecode=_ABSENT, code_copies=_ABSENT, object_size=16, text_kind_bit=2, ascii_size=48, text_size=72,
)  # fmt: skip
_3_10 = _3_9._replace(minor=10, frame_instruction=96)
_3_11 = _3_10._replace(
    minor=11, main_interpreter=48, runtime_gil=360, first_thread=16,
    thread_cframe=56, thread_frame=8, thread_pthread=152, thread_number=240,
    frame_caller=48, frame_instruction=56, frame_owner=69,
    code_flags=48, code_first_line=72, code_file=112, code_name=128, code_lines=136, code_bytecode=184,
)  # fmt: skip
_3_12 = _3_11._replace(
    minor=12, runtime_gil=_ABSENT, interpreter_gil=384, first_thread=72,
    thread_frame=0, thread_pthread=_ABSENT, thread_tid=144, thread_number=224,
    frame_caller=8, frame_code=0, frame_owner=70, code_first_line=68, code_bytecode=192, ascii_size=40, text_size=56,
)  # fmt: skip
_3_13 = _3_12._replace(
    minor=13, interpreter_gil=16, thread_cframe=_ABSENT, thread_frame=72, thread_tid=160, code_bytecode=200
)
_3_14 = _3_13._replace(minor=14, frame_owner=74, code_bytecode=208)
_3_14_FREE_THREADED = _3_14._replace(
    gil_holder=16, frame_owner=78, frame_copy=72,
    code_flags=64, code_first_line=84, code_file=128, code_name=144, code_lines=152, code_bytecode=232, code_copies=224,
    object_size=32, text_kind_bit=8, ascii_size=56, text_size=72,
)  # fmt: skip

_WITH_GIL = {(3, layout.minor): layout for layout in (_3_9, _3_10, _3_11, _3_12, _3_13, _3_14)}
_FREE_THREADED = {(3, 14): _3_14_FREE_THREADED}


class UnknownPython(Exception):
    """The message names it."""


def find_layout(version: tuple[int, int], memory: int, runtime_address: int) -> Layout:
    """`memory` is a descriptor of the process's. Raises OSError or struct.error if that has ended."""
    if (layout := _WITH_GIL.get(version)) is None:
        raise UnknownPython("Python {}.{}".format(*version))
    if version < (3, 13):
        return layout
    table = os.pread(memory, _DEBUG_OFFSETS.size, runtime_address)
    is_free_threaded, first_interpreter, first_thread = _DEBUG_OFFSETS.unpack(table)
    if is_free_threaded and (layout := _FREE_THREADED.get(version)) is None:
        raise UnknownPython("free-threaded Python {}.{}".format(*version))
    # These two differ between architectures.
    return layout._replace(main_interpreter=first_interpreter + 8, first_thread=first_thread)
