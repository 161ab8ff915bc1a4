import ctypes
import platform

import numpy as np
import pytest

from optap.collectors.probe.compiler import CORE_FOLDER
from optap.collectors.ring import layout, shared
from optap.collectors.ring.folder import RingFolder
from support import ROOT, compile_native, execute, need_program

CORE_SOURCES = sorted(CORE_FOLDER.glob("*.c"))


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    sources = [ROOT / "tests/probe/stress.c", *CORE_SOURCES]
    return compile_native(tmp_path_factory.mktemp("tsan") / "stress", "-fsanitize=thread", f"-I{CORE_FOLDER}", *sources)


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "pool"), [(1024, 0), (1 << 16, 1 << 14)], ids=["whole", "growing, then wrapping"])
def test_writers_are_clean_under_thread_sanitizer(stress, slots, pool):
    folder = RingFolder()
    folder.control.ring_slots, folder.control.patience_ns = slots, 200_000_000
    folder.control.pool_slots = folder.control.spare_slots = pool
    try:
        # Older runtimes of the sanitizer cannot map their shadow under a new kernel's address randomization.
        done = execute([need_program("setarch"), platform.machine(), "-R", stress], env={"OPTAP_RINGS": folder.address})
    finally:
        folder.remove()
    assert (done.returncode, done.stderr) == (0, "")
    produced, taken, dropped = map(int, done.stdout.split())
    assert taken > 1024
    assert taken + dropped == produced


def test_python_mirrors_the_c_declarations(tmp_path):
    claims = {
        "OPTAP_RING_VERSION": shared.RING_VERSION,
        "OPTAP_PAYLOAD_BYTES": shared.PAYLOAD_BYTES,
        "OPTAP_OPEN_SCOPES": shared.OPEN_SCOPES,
        "OPTAP_MIN_RING_SLOTS": shared.MIN_RING_SLOTS,
        "OPTAP_TEXT_LIFETIME": shared.TEXT_LIFETIME,
        "sizeof(struct optap_control)": ctypes.sizeof(shared.Control),
        "offsetof(struct optap_ring, open)": ctypes.sizeof(shared.RingHeader),
        **{f"OPTAP_{kind.name}": kind.value for kind in layout.Kind},
    }
    prefixes = "RUNTIME ENGINE TIMING DIRECTION MEMORY_EVENT STEP_SOURCE ACTION SPACE SYNC_KIND CAUSE MOMENT"
    for prefix in prefixes.split():
        claims |= {f"OPTAP_{prefix}_{name.upper()}": code for code, name in enumerate(getattr(layout, f"{prefix}S"))}

    def claim_field(struct, name, offset, size):
        claims[f"offsetof(struct {struct}, {name})"] = offset
        claims[f"sizeof(((struct {struct} *)0)->{name})"] = size

    irregular = {"ORIGIN": "optap_origin", "SLOT": "optap_slot", "RANDOM_TASK": "optap_kernel_record"}
    for name, dtype in vars(layout).items():
        if isinstance(dtype, np.dtype):
            struct = irregular.get(name, f"optap_{name.lower()}_record")
            claims[f"sizeof(struct {struct})"] = dtype.itemsize
            for field, (part, offset) in dtype.fields.items():
                claim_field(struct, field, offset, part.itemsize)
    for struct, mirror in (("optap_control", shared.Control), ("optap_ring", shared.RingHeader)):
        for field in (name for name, _ in mirror._fields_ if not name.startswith("_")):
            claim_field(struct, field, getattr(mirror, field).offset, getattr(mirror, field).size)
    assert "offsetof(struct optap_kernel_record, engine)" in claims
    source = tmp_path / "claims.c"
    checks = [f'_Static_assert({claim} == {value}, "{claim}");' for claim, value in claims.items()]
    source.write_text("\n".join(['#include "shared.h"', *checks, ""]))
    assert compile_native(tmp_path / "claims.o", "-c", f"-I{CORE_FOLDER}", source).exists()


@pytest.mark.slow
def test_the_core_builds_for_aarch64(tmp_path):
    flags = ["-O2", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    done = execute([need_program("aarch64-linux-gnu-gcc"), *flags, *CORE_SOURCES, "-o", tmp_path / "core.so"])
    assert (done.returncode, done.stderr) == (0, "")
