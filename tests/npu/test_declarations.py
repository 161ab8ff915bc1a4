"""What the hooks and the simulated runtime say of AscendCL, against the real headers in torch_npu's wheel."""

import re

import pytest

from npu.real_wheel import wheel_folder
from support import ROOT, execute, need_program

pytestmark = pytest.mark.slow

HOOKS, SIMULATED = ROOT / "collectors/hijack/ascend", ROOT / "collectors/simulator/ascend/include"
PROBE_FOLDERS = [f"-I{folder}" for folder in (HOOKS, HOOKS.parent / "interpose", ROOT / "collectors/probe")]
PRELUDE = "#include <stdbool.h>\n#include <stdio.h>\n#include <acl/acl.h>\n"


@pytest.fixture(scope="module")
def real():
    return f"-I{wheel_folder()}/torch_npu/include"


def cc(*arguments, source=None):
    done = execute([need_program("cc"), "-std=gnu11", *arguments, *(["-xc", "-"] if source else [])], input=source)
    assert done.returncode == 0, done.stderr
    return done.stdout


def declarations(headers, folder):
    cc(headers, "-c", "-o", folder / "list.o", "-aux-info", folder / "list", source=PRELUDE)
    listed = (folder / "list").read_text().replace("/* ??? */", "void")
    return {name: whole for whole, name in re.findall(r"(extern .*?\b(acl\w+) \(.*\);)", listed)}


def prototypes(headers, folder):
    """Each function's parameter types."""
    return {name: split(whole.partition("(")[2][:-2]) for name, whole in declarations(headers, folder).items()}


def split(parameters):
    return [] if parameters.strip() in ("", "void") else re.split(r",\s*(?![^()]*\))", parameters.strip())


def test_the_simulated_headers_functions(real, tmp_path):
    """Declared again after the real header, any that differs is a conflict."""
    ours = declarations(f"-I{SIMULATED}", tmp_path)
    assert len(ours) > 100 and ours.keys() <= declarations(real, tmp_path).keys()
    cc(real, "-fsyntax-only", source=PRELUDE + "\n".join(ours.values()))


def test_the_simulated_headers_constants_and_layouts(real, tmp_path):
    text = "".join(header.read_text() for header in (SIMULATED / "acl").rglob("*.h"))
    figures = sorted(set(re.findall(r"\bACL_\w+", text)))
    figures += [f"sizeof({name})" for name in re.findall(r"\} (acl\w+);", text)]
    figures += ["offsetof(aclrtBinaryLoadOption, value.magic)", "offsetof(aclrtBinaryLoadOptions, numOpt)"]
    lines = "".join(f'printf("{figure} %lld\\n", (long long){figure});' for figure in figures)

    def printed(headers):
        cc(headers, "-o", tmp_path / "print", source=f"{PRELUDE}int main(void) {{ {lines} }}")
        return execute([tmp_path / "print"]).stdout.splitlines()

    assert printed(f"-I{SIMULATED}") == printed(real) and len(figures) > 60


def test_the_hooks_parameters(real, tmp_path):
    """A hook may name more than a symbol has, and a `word` passes on anything that fits in a register."""
    theirs = prototypes(real, tmp_path)
    text = cc(*PROBE_FOLDERS, "-E", "-P", *sorted(HOOKS.glob("*.c")))
    checks, compared = [], set()
    hooks = r'typedef intptr_t (\w+)_function \(([^;]*)\);.*?struct optap_hook \1_hook = \{((?:"[^"]*"\s*)+),'
    for _, parameters, symbols in re.findall(hooks, text, re.S):
        for symbol in set(symbols.replace('"', " ").split()) & theirs.keys():
            compared.add(symbol)
            assert len(split(parameters)) >= len(theirs[symbol]), symbol
            for ours, declared in zip(split(parameters), theirs[symbol], strict=False):
                our_type, name = re.fullmatch(r"(.*?)(\w+)", ours.strip()).groups()
                size = "sizeof(void *)" if "*" in our_type else f"sizeof({our_type})"
                relation = ">=" if our_type.strip() == "word" else "=="
                checks.append(f'_Static_assert({size} {relation} sizeof({declared}), "{symbol}: {ours}");')
                assert name != "stream" or "aclrtStream" in declared, symbol
    assert len(compared) > 30
    cc(real, "-fsyntax-only", source=PRELUDE + "typedef uintptr_t word;\n" + "\n".join(checks))


def test_the_probes_own_calls(real, tmp_path):
    theirs, text = prototypes(real, tmp_path), "".join(source.read_text() for source in HOOKS.glob("*.c"))
    calls = re.findall(r"(?:EITHER\(\w+, |_ORIGINAL\((?:[\w *]+, )?)(acl\w+),\s*\(([^)]*)\)", text)
    checks = [
        f'_Static_assert(sizeof({ours}) == sizeof({declared}), "{name}: {ours}");'
        for name, parameters in calls
        for ours, declared in zip(split(parameters), theirs[name], strict=True)
    ]
    assert len(calls) > 14
    cc(real, "-fsyntax-only", source=PRELUDE + "\n".join(checks))


def test_the_probes_constants(real):
    text = "".join(path.read_text() for path in HOOKS.glob("*.[ch]"))
    same = {
        "EVENT_TIME_LINE": "ACL_EVENT_TIME_LINE",
        "FUNCTION_ATTRIBUTE_KERNEL_TYPE": "ACL_FUNC_ATTR_KERNEL_TYPE",
        "RT_ERROR_NO_EVENT_RESOURCE": "ACL_ERROR_RT_NO_EVENT_RESOURCE",
        "ATTRIBUTE_AI_CORES": "ACL_DEV_ATTR_AICORE_CORE_NUM",
        "ATTRIBUTE_MEMORY_BYTES": "ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE",
        "ACL_BETWEEN_DEVICES": "ACL_MEMCPY_INTER_DEVICE_TO_DEVICE",
        "LOAD_OPTION_MAGIC": "ACL_RT_BINARY_LOAD_OPT_MAGIC",
        "KERNEL_TYPE_AI_CPU": "ACL_KERNEL_TYPE_AICPU",
    }
    values = {ours: re.search(rf"\b{ours} (?:= )?(\d\w*)", text)[1] for ours in same}
    checks = [f'_Static_assert({values[ours]} == {theirs}, "{ours}");' for ours, theirs in same.items()]
    cc(real, "-fsyntax-only", source=PRELUDE + "\n".join(checks))
