"""The sampler's knowledge of CPython, against each version's own headers and line numbers."""

import struct
import sys

import pytest

from optap.collectors.hijack.python import layouts
from optap.collectors.hijack.python.sampler import SOURCES, build_sampler
from optap.collectors.probe.compiler import CORE_FOLDER
from sampling.sampled import every_python, python_of
from support import execute, need_program

LINES = """
import argparse, asyncio.base_events, ctypes, dis, sys

line_at = ctypes.CDLL(sys.argv[1]).optap_line_at

def check(code):
    table = code.co_lnotab if sys.version_info < (3, 10) else code.co_linetable
    if sys.version_info < (3, 10):
        starts = [*dis.findlinestarts(code), (len(code.co_code), 0)]
        spans = [(start, end, line) for (start, line), (end, _) in zip(starts, starts[1:])]
    else:
        spans = [span for span in code.co_lines() if span[2] and span[0] < span[1]]
    for start, end, line in spans:
        for offset in (start, end - 2):
            assert line_at(sys.version_info[1], table, ctypes.c_size_t(len(table)), code.co_firstlineno, offset) == line
    return len(spans) + sum(check(each) for each in code.co_consts if isinstance(each, type(code)))

far_apart = "x = [" + "a + b, " * 300 + "\\n" * 5000 + "c]\\nfor i in x:" + "\\n" * 300 + "  pass"
sources = [far_apart, *(open(module.__file__).read() for module in (argparse, asyncio.base_events))]
assert sum(check(compile(source, "", "exec")) for source in sources) > 1000
"""


def claims_of(layout):
    """What each field must equal, in C."""
    minor, frame = layout.minor, "PyFrameObject" if layout.minor < 11 else "_PyInterpreterFrame"

    def since(version, now, before=None):
        return now if minor >= version else before

    places = {
        "runtime_gil": since(12, None, "_PyRuntimeState, ceval.gil"),
        "interpreter_gil": since(12, "PyInterpreterState, ceval.gil"),
        "gil_holder": "struct _gil_runtime_state, last_holder",
        "thread_cframe": since(13, None, since(11, "PyThreadState, cframe")),
        "thread_frame": since(
            13, "PyThreadState, current_frame", since(11, "_PyCFrame, current_frame", "PyThreadState, frame")
        ),
        "thread_pthread": since(12, None, "PyThreadState, thread_id"),
        "thread_tid": since(12, "PyThreadState, native_thread_id"),
        "thread_number": "PyThreadState, id",
        "frame_caller": f"{frame}, {since(11, 'previous', 'f_back')}",
        "frame_code": f"{frame}, {since(13, 'f_executable', 'f_code')}",
        "frame_instruction": f"{frame}, {since(13, 'instr_ptr', since(11, 'prev_instr', 'f_lasti'))}",
        "frame_owner": since(11, f"{frame}, owner"),
        "code_flags": "PyCodeObject, co_flags",
        "code_first_line": "PyCodeObject, co_firstlineno",
        "code_file": "PyCodeObject, co_filename",
        "code_name": f"PyCodeObject, {since(11, 'co_qualname', 'co_name')}",
        "code_lines": f"PyCodeObject, {since(10, 'co_linetable', 'co_lnotab')}",
        "code_bytecode": since(11, "PyCodeObject, co_code_adaptive"),
    }
    if layout.frame_copy >= 0:
        places |= {"frame_copy": f"{frame}, tlbc_index", "code_copies": "PyCodeObject, co_tlbc"}
    if minor < 13:
        places["main_interpreter"] = "_PyRuntimeState, interpreters.main"
        places["first_thread"] = f"PyInterpreterState, {since(11, 'threads.head', 'tstate_head')}"
    claims = [(f"offsetof({place})" if place else -1, getattr(layout, name)) for name, place in places.items()]
    claims += [("sizeof(PyObject)", layout.object_size), ("offsetof(PyThreadState, next)", 8)]
    claims += [("sizeof(PyASCIIObject)", layout.ascii_size), ("sizeof(PyCompactUnicodeObject)", layout.text_size)]
    claims += [("offsetof(struct _gil_runtime_state, cond)", layout.gil_holder + 24)]
    if minor >= 13:
        table = layouts._DEBUG_OFFSETS
        positions = table.unpack(struct.pack(f"{table.size // 8}Q", *range(0, table.size, 8)))
        entries = ("free_threaded", "runtime_state.interpreters_head", "interpreter_state.threads_head")
        claims += [(f"offsetof(_Py_DebugOffsets, {entry})", at) for entry, at in zip(entries, positions, strict=True)]
    return claims


@every_python
def test_the_offsets_are_those_in_the_headers(tmp_path, version):
    minor = int(version[2:].rstrip("t"))
    layout = (layouts._FREE_THREADED if version.endswith("t") else layouts._WITH_GIL)[3, minor]
    frames = "pycore_interpframe.h" if minor >= 14 else "pycore_frame.h" if minor >= 11 else "frameobject.h"
    headers = ["Python.h", "stddef.h", "pycore_runtime.h", "pycore_interp.h", frames]
    lines = [f"#include <{header}>" for header in headers]
    lines += [f'_Static_assert({claim} == {value}, "{claim}");' for claim, value in claims_of(layout)]
    (tmp_path / "claims.c").write_text("\n".join([*lines, ""]))
    folder = python_of(version).parents[1] / f"include/python{version}"
    flags = ["-fsyntax-only", "-DPy_BUILD_CORE", f"-I{folder}", f"-I{folder}/internal"]
    done = execute([need_program("cc"), *flags, tmp_path / "claims.c"])
    assert done.returncode == 0, done.stderr


@every_python
def test_lines_are_those_that_python_gives(version):
    done = execute([python_of(version), "-c", LINES, build_sampler()])
    assert (done.returncode, done.stderr) == (0, "")


def test_a_python_that_is_not_known_is_named():
    with pytest.raises(layouts.UnknownPython, match=r"^Python 3\.99$"):
        layouts.find_layout((3, 99), sys.maxsize, 0)


@pytest.mark.slow
def test_the_sampler_builds_for_aarch64(tmp_path):
    flags = ["-O2", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-I{CORE_FOLDER}"]
    done = execute([need_program("aarch64-linux-gnu-gcc"), *flags, *SOURCES, "-o", tmp_path / "sampler.so"])
    assert (done.returncode, done.stderr) == (0, "")
