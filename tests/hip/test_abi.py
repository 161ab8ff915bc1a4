"""Compares what optap assumes of HIP and rocprofiler-sdk with each set of their real headers that is installed."""

import os
import re
from pathlib import Path

import pytest

from hip.rocm import HERE
from support import ROOT, execute, missing, need_program

HIJACK = ROOT / "collectors/hijack"
INCLUDES = [f"-I{HIJACK}/hip", f"-I{HIJACK}/interpose", f"-I{ROOT}/collectors/probe"]


# Debian's are of HIP 5.2 or later, and those in Triton's wheel of HIP 7.1, with parts of the SDK and of roctracer.
HEADERS = {"Debian": Path("/usr/include"), "Triton": ROOT / "build/triton/triton/backends/amd/include"}
if (ROCM := Path(os.environ.get("ROCM_PATH", "/opt/rocm")) / "include").is_dir():
    HEADERS["ROCm"] = ROCM
with_profilers = pytest.mark.parametrize("headers", sorted(HEADERS.keys() - {"Debian"}), indirect=True)


@pytest.fixture(params=HEADERS)
def headers(request):
    if not (HEADERS[request.param] / "hip/hip_runtime_api.h").exists():
        missing(f"the HIP headers of {request.param} are not installed: see .ci/run")
    return HEADERS[request.param]


def compiled(compiler, headers, *arguments):
    done = execute([need_program(compiler), "-D__HIP_PLATFORM_AMD__", "-isystem", headers, *INCLUDES, *arguments])
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_hips_structs_and_constants(headers, tmp_path):
    compiled("cc", headers, HERE / "check_hip_abi.c", "-o", tmp_path / "check")
    assert execute([tmp_path / "check"]).returncode == 0


@with_profilers
def test_the_sdks_structs_and_constants(headers):
    records = headers / "rocprofiler-sdk/buffer_tracing.h"
    if not records.exists():
        pytest.skip("these headers do not include rocprofiler-sdk")
    flags = ["-DHAS_COPY_RECORD"] * ("} rocprofiler_buffer_tracing_memory_copy_record_t" in records.read_text())
    compiled("c++", headers, "-std=c++17", "-fsyntax-only", *flags, HERE / "check_sdk_abi.cpp")


@with_profilers
def test_the_tracer_callbacks_structs_and_constants(headers):
    if not (headers / "roctracer/ext/prof_protocol.h").exists():
        pytest.skip("these headers do not include roctracer")
    flags = ["-std=c++17", "-fsyntax-only", "-isystem", headers / "roctracer"]
    compiled("c++", headers, *flags, HERE / "check_tracer_abi.cpp")


@pytest.mark.slow
def test_the_hooks_compile_for_aarch64():
    sources = sorted((HIJACK / "hip").glob("*.c"))
    done = execute([need_program("aarch64-linux-gnu-gcc"), "-fsyntax-only", "-Wall", "-Werror", *INCLUDES, *sources])
    assert done.returncode == 0, done.stderr


def parameters(text):
    """Splits at the commas that are not inside a function pointer's own list."""
    return [] if text.strip() in ("", "void") else re.split(r",\s*(?![^()]*\))", text.strip())


def test_each_hook_takes_parameters_of_the_sizes_that_hip_declares(headers, tmp_path):
    hooks = compiled("cc", headers, "-E", "-P", *sorted((HIJACK / "hip").glob("*.c")))
    ours = dict(re.findall(r"typedef intptr_t (\w+)_function \((.*?)\);", hooks))
    symbols = re.findall(r'struct optap_hook (\w+)_hook = \{((?:"[^"]*"\s*)+),', hooks)

    prelude = '#include <hip/hip_runtime_api.h>\n#include "abi.h"\n'
    (tmp_path / "list.c").write_text(prelude)
    compiled("cc", headers, "-c", "-o", tmp_path / "list.o", "-aux-info", tmp_path / "listed", tmp_path / "list.c")
    theirs = dict(re.findall(r"extern hipError_t (\w+) \((.*)\);", (tmp_path / "listed").read_text()))

    checks, compared = [prelude], set()
    for hook, quoted in symbols:
        for symbol in set(quoted.replace('"', "").split()) & theirs.keys():
            compared.add(symbol)
            assert len(parameters(ours[hook])) == len(parameters(theirs[symbol])), symbol
            for named, real in zip(parameters(ours[hook]), parameters(theirs[symbol]), strict=True):
                our_type = re.sub(r"\w+$", "", named)
                checks.append(f'_Static_assert(sizeof({our_type}) == sizeof({real}), "{symbol}: {named}");')
    assert len(compared) > 90
    (tmp_path / "checks.c").write_text("\n".join(checks))
    compiled("cc", headers, "-fsyntax-only", tmp_path / "checks.c")
