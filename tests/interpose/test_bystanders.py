"""The watcher is in every program under `optap run`, and nearly all of them use no hooked runtime."""

import pytest

from interpose.hooked import record, record_unharmed
from support import compile_native, execute, need_program

HELLO = '#include <stdio.h>\nint main(void) { return puts("hello") < 0; }'


def program(folder, source, *flags, name="program"):
    (folder / f"{name}.c").write_text(source)
    return compile_native(folder / name, folder / f"{name}.c", *flags)


def test_an_absent_runtime_stays_absent_and_its_hooks_are_never_loaded(tmp_path):
    source = """#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <errno.h>
        #include <stdio.h>
        extern int hipMalloc(void) __attribute__((weak));
        int main(void) {
            if (errno || dlerror() || !dlopen("libresolv.so.2", RTLD_NOW) || dlerror()) return 1;
            if (hipMalloc || dlsym(RTLD_DEFAULT, "hipFree") || dlsym(RTLD_DEFAULT, "rocprofiler_configure")) return 2;
            return dlsym(RTLD_DEFAULT, "optap_recording") != NULL;
        }"""
    assert record_unharmed([program(tmp_path, source, "-ldl")]).outcome == (0, "", "")


def test_only_the_watcher_is_added_to_a_process():
    def libraries(maps):
        return {line.split()[-1] for line in maps.splitlines() if ".so" in line}

    command = ["cat", "/proc/self/maps"]
    (added,) = libraries(record(command).outcome[1]) - libraries(execute(command).stdout)
    assert "liboptap-watcher" in added


@pytest.mark.parametrize("flags", ["-static", "-fsanitize=address", "-fsanitize=leak", "-fsanitize=undefined", "-pg"])
def test_specially_built_programs_run(tmp_path, flags):
    command = [program(tmp_path, HELLO, flags)]
    assert record_unharmed(command, env={"GMON_OUT_PREFIX": tmp_path / "gmon"}).outcome[1] == "hello\n"


def test_address_sanitizer_runs_whoever_else_sets_its_options(tmp_path):
    own_defaults = 'const char *__asan_default_options(void) { return "detect_leaks=0"; }\n'
    plain = program(tmp_path, HELLO, "-fsanitize=address")
    particular = program(tmp_path, own_defaults + HELLO, "-fsanitize=address", name="particular")
    script = f"ASAN_OPTIONS=detect_leaks=0 {plain} && {particular}"
    assert record_unharmed(["sh", "-c", script]).outcome[1] == "hello\n" * 2


def test_a_library_with_much_static_tls_loads(tmp_path):
    """As jemalloc and the sanitizers have. Under LD_AUDIT this program would not start."""
    source = '__thread char big[65536] __attribute__((tls_model("initial-exec"))); char *get(void) { return big; }'
    library = program(tmp_path, source, "-shared", "-fPIC", name="libbig.so")
    assert record_unharmed([program(tmp_path, HELLO)], env={"LD_PRELOAD": library}).outcome[1] == "hello\n"


def test_shell_scripts_run():
    assert record_unharmed(["bash", "-c", "echo $(echo a | tr a b); sh -c 'echo c'"]).outcome[1] == "b\nc\n"


def test_a_program_on_another_libc_runs(tmp_path):
    (tmp_path / "hello.c").write_text(HELLO)
    assert execute([need_program("musl-gcc"), "-o", tmp_path / "hello", tmp_path / "hello.c"]).returncode == 0
    assert record_unharmed([tmp_path / "hello"]).outcome[1] == "hello\n"
