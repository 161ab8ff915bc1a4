import errno
import os

import pytest

from interpose.hooked import record, record_unharmed
from interpose.mock import HERE, WAYS, Mock, with_mock_hooks
from optap.collectors.hijack.watcher.carrying import preload_watcher
from support import need_program, python_script


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    return Mock(tmp_path_factory.mktemp("mock"))


@pytest.fixture(scope="module")
def scenarios(mock):
    return mock.build("scenarios", HERE / "scenarios.c", "-lmockrt")


def hooked(*command, **options):
    return record_unharmed(command, launch=with_mock_hooks, **options)


def calls(recording):
    return recording.rows("runtime_calls", "name", "status")


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_calling_is_seen_once(mock, way):
    recording = hooked(mock.caller(way))
    assert calls(recording) == [("mockLaunch", 42)]
    assert recording.rows("kernels", "call") == recording.rows("runtime_calls", "id")


def test_ctypes_is_seen_and_each_library_keeps_its_own_original(mock, tmp_path):
    # This one has the older kind of hash table, and its symbols share pages with its code.
    second = mock.build_runtime("libmockrt2.so", 7, "-Wl,--hash-style=sysv,-z,noseparate-code")
    source = f"""
        import ctypes
        first, second = ctypes.CDLL("{mock.runtime}"), ctypes.CDLL("{second}")
        print(first.mockOpAdd(1), second.mockOpAdd(1), hasattr(first, "mockAbsent"))
    """
    recording = hooked(*python_script(tmp_path, source))
    assert calls(recording) == [("mockLaunch", 2), ("mockOpAdd", 3), ("mockLaunch", 2), ("mockOpAdd", 9)]


def test_arguments_results_and_errno_pass_through(scenarios):
    recording = hooked(scenarios, "passing")
    assert recording.outcome[1].split()[:3] == [str(errno.EPIPE), str(errno.ENOSPC), "mock"]
    assert recording.rows("runtime_calls", "name") == ["mockFail", "mockWide"]


def test_nested_calls_are_reported_once_unless_the_outer_hook_is_transparent(scenarios):
    expected = [("mockLaunchTwice", 4), ("mockLaunch", 4), ("mockOpAdd", 5), ("mockOpMul", 9)]
    assert calls(hooked(scenarios, "nesting")) == expected


def test_a_hook_can_change_arguments_and_gets_the_runtimes_error_for_a_missing_function(scenarios):
    assert record([scenarios, "originals"], launch=with_mock_hooks).outcome == (0, "101 153\n", "")


def test_the_current_device_is_per_thread(scenarios):
    assert hooked(scenarios, "threads").rows("kernels", "stream") == [5, 0, 3]


def test_hooks_work_after_fork(scenarios):
    kernels = hooked(scenarios, "fork").rows("kernels", "pid", "stream")
    assert len({pid for pid, _ in kernels}) == 2
    assert [device for _, device in kernels] == [2, 2]


def test_hooks_work_in_constructors_and_destructors(mock):
    source = """int mockLaunch(int);
        __attribute__((constructor)) static void early(void) { mockLaunch(1); }
        __attribute__((destructor)) static void late(void) { mockLaunch(2); }"""
    mock.library("libearly.so", mock.source("early.c", source), "-fno-plt", "-lmockrt")
    program = mock.build("early", mock.source("empty.c", "int main(void) {}"), "-learly")
    assert hooked(program).rows("runtime_calls", "status") == [2, 4]


def test_an_exception_through_a_hook_leaves_later_calls_visible(mock):
    need_program("c++")
    source = """#include "mock_runtime.h"
        int main() { try { mockCallBack([] { throw 1; }); } catch (int) { return mockLaunch(0); } return 1; }"""
    program = mock.build("throwing", mock.source("throwing.cpp", source), "-lmockrt", "-lstdc++")
    assert calls(hooked(program)) == [("mockCallBack", -1), ("mockLaunch", 0)]


def test_reloading_a_runtime_does_not_use_up_the_hooks(mock, tmp_path):
    source = f"""
        import ctypes, _ctypes
        for _ in range(900):
            runtime = ctypes.CDLL("{mock.runtime}")
            launch = runtime.mockLaunch
            assert launch(1) == 2
            _ctypes.dlclose(runtime._handle)
        ctypes.CDLL("libresolv.so.2")
        print(launch(1), "libmockrt" in open("/proc/self/maps").read())
    """
    recording = record(python_script(tmp_path, source), launch=with_mock_hooks)
    assert recording.outcome == (0, "153 False\n", "")
    assert calls(recording) == [("mockLaunch", 2)] * 900 + [("mockLaunch", 153)]
    assert not recording.warnings


def test_more_functions_than_hooks_is_said_and_harms_nothing(mock, tmp_path):
    aliases = "".join(f'int mockOp{i}(int) __attribute__((alias("same")));\n' for i in range(8300))
    library = mock.library("libmockrt_ops.so", mock.source("ops.c", f"int same(int x) {{ return x; }}\n{aliases}"))
    source = f"""
        import ctypes
        ops = ctypes.CDLL("{library}")
        print(sum(ops[f"mockOp{{i}}"](i) for i in range(8300)))
    """
    recording = hooked(*python_script(tmp_path, source))
    assert all(name == f"mockOp{status}" for name, status in calls(recording))
    assert len(calls(recording)) == 8192
    assert any("at most 8192 can be hooked" in warning for warning in recording.warnings)


def test_the_users_own_wrapper_still_finds_the_next_definition(mock):
    source = """#define _GNU_SOURCE
        #include <dlfcn.h>
        int mockLaunch(int value) { return ((int (*)(int))dlsym(RTLD_NEXT, "mockLaunch"))(value) + 1; }"""
    wrapper = mock.library("libwrapper.so", mock.source("wrapper.c", source))
    recording = hooked(mock.caller("no PLT"), env={"LD_PRELOAD": wrapper})
    assert (recording.outcome[1], calls(recording)) == ("43\n", [("mockLaunch", 42)])


def test_the_users_own_auditor_still_runs(mock):
    source = """#include <unistd.h>
        unsigned la_version(unsigned version) { return write(1, "audited\\n", 8) == 8 ? version : 0; }"""
    auditor = mock.library("libauditor.so", mock.source("auditor.c", source))
    recording = hooked(mock.caller("lazy binding"), env={"LD_AUDIT": auditor})
    assert (recording.outcome[1], calls(recording)) == ("audited\n42\n", [("mockLaunch", 42)])


def test_read_only_tables_are_read_only_again(mock):
    source = """#include <stdio.h>
        #include <string.h>
        #include "mock_runtime.h"
        int main(void) {
            char line[4096], mode[8];
            unsigned long start, end, writable = 0;
            for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
                if (sscanf(line, "%lx-%lx %s", &start, &end, mode) && strstr(line, FOLDER) && mode[1] == 'w')
                    writable += end - start;
            printf("%lu\\n", writable);
            return mockLaunch(0);
        }"""
    program = mock.build("sealed", mock.source("sealed.c", source), "-Wl,-z,now,-z,relro", "-lmockrt")
    assert calls(hooked(program)) == [("mockLaunch", 0)]


def test_hooks_that_cannot_load_are_a_warning(mock):
    def with_lost_hooks(command, environment):
        environment["OPTAP_HOOKS"] = f"libmockrt*={mock.folder}/lost.so"
        return command

    (warning,) = record_unharmed([mock.caller("dlopen and dlsym")], launch=with_lost_hooks).warnings
    assert "libmockrt* are not recorded" in warning and "lost.so" in warning


def test_a_runtime_that_arrives_unannounced_is_noticed_at_exit(mock):
    """A program built for gprof takes the call by which libraries announce themselves."""
    program = mock.build("gprof", HERE / "caller.c", *WAYS["dlopen and dlsym"][0], "-pg", "-rdynamic")
    recording = hooked(program, env={"GMON_OUT_PREFIX": mock.folder / "gmon"})
    assert calls(recording) == []
    assert any("loaded but no kernel launch was seen" in warning for warning in recording.warnings)


@pytest.mark.slow
def test_on_aarch64_under_emulation(tmp_path, monkeypatch):
    compiler = "aarch64-linux-gnu-gcc"
    emulator, arm = need_program("qemu-aarch64"), Mock(tmp_path, compiler)

    def emulated(command, environment):
        guest = {"OPTAP_RINGS": environment["OPTAP_RINGS"]}
        with monkeypatch.context() as patch:
            patch.setenv("CC", compiler)
            patch.setenv("OPTAP_CACHE", os.environ["OPTAP_CACHE"] + "-aarch64")
            with_mock_hooks(command, guest)
            preload_watcher(guest, [], [])
        settings = [word for name, value in guest.items() for word in ("-E", f"{name}={value}")]
        return [emulator, "-L", "/usr/aarch64-linux-gnu", *settings, *command]

    for way in ("lazy binding", "no PLT", "address in a constant table", "RTLD_DEEPBIND plugin"):
        recording = record([arm.caller(way)], launch=emulated)
        assert (recording.outcome, calls(recording)) == ((0, "42\n", ""), [("mockLaunch", 42)]), way
    recording = record([arm.build("scenarios", HERE / "scenarios.c", "-lmockrt"), "passing"], launch=emulated)
    assert recording.outcome == (0, f"{errno.EPIPE} {errno.ENOSPC} mock 830\n", "")
    assert recording.rows("runtime_calls", "name") == ["mockFail", "mockWide"]
