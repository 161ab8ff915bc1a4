"""The layer declares OpenCL for itself. It must agree with the real headers, and build without them."""

import re

import pytest

from optap.collectors.probe.compiler import CORE_FOLDER
from support import ROOT, compile_native, execute, need_program

LAYER = ROOT / "collectors/hijack/opencl"
SOURCES = sorted(LAYER.glob("*.c"))
CHECK_FUNCTIONS = """
#include "signature.h"
#define FUNCTION(slot, type, name, parameters) \\
    _Static_assert(offsetof(cl_icd_dispatch, name) == slot * sizeof(void *), "slot of " #name); \\
    _Static_assert(__builtin_types_compatible_p(__typeof__(((cl_icd_dispatch *)0)->name), \\
                                                type (*)(PARAMETERS(parameters))), "type of " #name);
#include "functions.h"
"""


def test_types_constants_slots_and_signatures_match_the_real_headers(headers, tmp_path):
    api = (LAYER / "api.h").read_text()
    constants = re.findall(r"^#define (CL_\w+) (.+)", api, re.MULTILINE)
    assert len(constants) == api.count("#define CL_")
    slots = re.search(r"#define SLOTS (\d+)", (LAYER / "layer.c").read_text())[1]
    lines = [
        "#define CL_TARGET_OPENCL_VERSION 300",
        "#include <CL/cl_layer.h>",
        *re.findall(r"^typedef .*", api, re.MULTILINE),  # C accepts a repeated typedef only if it is the same
        *(f'_Static_assert({name} == {value}, "{name}");' for name, value in constants),
        f'_Static_assert(sizeof(cl_icd_dispatch) >= {slots} * sizeof(void *), "slots");',
        CHECK_FUNCTIONS,
    ]
    (source := tmp_path / "check.c").write_text("\n".join(lines))
    compile_native(tmp_path / "check.o", "-c", f"-I{LAYER}", source)


@pytest.mark.slow
def test_it_builds_for_aarch64_without_opencl_headers(tmp_path):
    flags = ["-std=gnu11", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
    library = tmp_path / "layer.so"
    done = execute([need_program("aarch64-linux-gnu-gcc"), *flags, "-H", f"-I{CORE_FOLDER}", *SOURCES, "-o", library])
    assert done.returncode == 0, done.stderr
    assert "api.h" in done.stderr and "/CL/" not in done.stderr
    symbols = execute([need_program("aarch64-linux-gnu-nm"), "-D", "--defined-only", "-j", library]).stdout.split()
    assert symbols == [
        "clDeinitLayer",
        "clGetLayerInfo",
        "clInitLayer",
        "clInitLayerWithProperties",
        "optap_opencl_flush",
    ]
