"""However a process is started, it behaves as it does alone, and is recorded or else named."""

import os
import platform
import shlex
import shutil
import sys
import tempfile
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

import optap
from commands.running import running
from interpose.hooked import record, record_unharmed
from support import ROOT, compile_native, execute, need_program, profile, python_script, wait_until

PYTHON = shlex.quote(sys.executable)
WAYS = "execve execv execvp execvpe execl execlp execle fexecve execveat vfork posix_spawn posix_spawnp system popen"
SHOW_LISTS = 'echo "${LD_PRELOAD-unset} ${PYTHONPATH-unset} ${ASAN_OPTIONS-unset} ${LD_AUDIT-unset}"'
NOBODY = 65534


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    return compile_native(tmp_path_factory.mktemp("launcher") / "launcher", ROOT / "tests/commands/launcher.c")


@pytest.mark.parametrize("way", WAYS.split())
def test_a_child_with_an_empty_environment_is_recorded_and_finds_it_empty(launcher, emit, way):
    assert len(record_unharmed([launcher, way, emit, "ops=3"]).rows("ops")) == 3
    assert "OPTAP" not in record_unharmed([launcher, way, need_program("env"), "--"]).stdout


@pytest.mark.parametrize("value", [None, "", "libm.so.6", "libm.so.6 libresolv.so.2:"])
def test_the_loaders_variables_are_as_the_user_left_them(emit, value):
    script = f"{SHOW_LISTS}; env | grep -c LD_PRELOAD; sh -c '{SHOW_LISTS}'; {emit} ops=2"
    variables = {} if value is None else {"LD_PRELOAD": value, "ASAN_OPTIONS": "verify_asan_link_order=0"}
    assert len(record_unharmed(["bash", "-c", script], env=variables).rows("ops")) == 2


def test_a_scripts_own_preload_takes_effect(tmp_path):
    (tmp_path / "own.c").write_text("int getuid(void) { return 4242; } int geteuid(void) { return 4242; }")
    own = compile_native(tmp_path / "own.so", "-shared", "-fPIC", tmp_path / "own.c")
    script = f'[ -z "$LD_PRELOAD" ] && export LD_PRELOAD={own}; id -u; grep -c -m1 own.so /proc/self/maps'
    assert record_unharmed(["bash", "-c", script]).stdout == "4242\n1\n"


def test_ldd_does_not_list_the_watcher():
    assert "libc.so" in record_unharmed(["sh", "-c", "ldd /bin/sh | cut -d'(' -f1"]).stdout


def test_srun_keeps_the_variables_that_it_sends_to_its_tasks(tmp_path):
    (tmp_path / "srun").symlink_to(need_program("printenv"))
    assert "liboptap-watcher" in record([tmp_path / "srun", "LD_PRELOAD"]).stdout


def test_an_environment_that_only_just_fits_still_does(tmp_path):
    source = """
        import os, sys
        def starts(size):
            variables = {f"V{n}": "x" * min(100_000, size - n) for n in range(0, size, 100_000)}
            try:
                return os.waitpid(os.posix_spawn("/bin/true", ["true"], variables), 0)[1] == 0
            except OSError:
                return False
        import bisect
        print(bisect.bisect(range(1 << 23), False, key=lambda size: not starts(size)))
    """
    assert int(record_unharmed(python_script(tmp_path, source)).stdout) > 100_000


def test_a_program_for_another_machine_gets_no_preload(tmp_path):
    """Its loader would complain. This one has none, and exits with 1 if it has any variable."""
    if platform.machine() != "x86_64":
        pytest.skip("the program is written for x86")
    source = ".globl _start\n_start: xorl %ebx,%ebx; cmpl $0,12(%esp); setne %bl; movl $1,%eax; int $0x80\n"
    (tmp_path / "old.s").write_text(source)
    old = compile_native(tmp_path / "old", "-m32", "-nostdlib", "-static", tmp_path / "old.s")
    assert record(["env", "-i", old]).outcome[0] == execute(["env", "-i", old]).returncode


def test_markers_work_in_a_python_with_an_empty_environment(tmp_path):
    command = ["env", "-i", *python_script(tmp_path, "import optap\nwith optap.range('marked'): pass")]
    assert record_unharmed(command).rows("ranges", "name") == ["marked"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "importing",
    [
        "import threading; t = threading.Thread(target=__import__, args=['torch']); t.start(); t.join(); import torch",
        "import importlib.util as u, sys; spec = u.find_spec('torch'); spec.loader = u.LazyLoader(spec.loader);"
        "sys.modules['torch'] = torch = u.module_from_spec(spec); spec.loader.exec_module(torch)",
    ],
    ids=["on a thread", "lazily"],
)
def test_torch_is_tapped_however_it_is_imported(importing):
    source = f"{importing}; torch.ones(1); print(type(torch.__spec__))"
    recording = record([sys.executable, "-I", "-c", source])
    assert recording.outcome == (0, "<class '_frozen_importlib.ModuleSpec'>\n", "")
    assert recording.rows("ops", "name").count("aten::ones") == 1


@pytest.mark.slow
def test_a_process_out_of_reach_is_named_and_the_session_is_not_whole(tmp_path, launcher, emit):
    _, script = python_script(tmp_path, "import torch; torch.ones(1)", name="unseen.py")
    done = profile(tmp_path, ["sh", "-c", f"{emit} ops=1; {launcher} 'system call' {PYTHON} {script} --token s3cret"])
    integrity = done.session.integrity
    assert (integrity.finished, integrity.unrecorded, len(done.session.ops)) == (False, 1, 1)
    [warning] = integrity.warnings
    assert "unseen.py --token ***" in warning and "PyTorch is not recorded" in warning
    assert "session is incomplete" in done.stderr and "s3cret" not in done.stderr


@pytest.mark.slow
def test_a_cpp_program_on_libtorch_is_named(tmp_path):
    (tmp_path / "main.c").write_text("int main(void) { return 0; }")
    folder = Path(find_spec("torch").origin).with_name("lib")
    linking = [f"-L{folder}", f"-Wl,-rpath,{folder},--no-as-needed,--allow-shlib-undefined", "-ltorch_cpu"]
    recording = record_unharmed([compile_native(tmp_path / "native", tmp_path / "main.c", *linking)])
    [warning] = recording.warnings
    assert "/native)" in warning and "PyTorch ops are not recorded" in warning


def folder_for_all():
    if os.geteuid():
        pytest.skip("only root can become another user")
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def public_folder():
    yield from folder_for_all()


@pytest.fixture(scope="module")
def own_cache():
    yield from folder_for_all()


def test_a_worker_that_changes_its_user_is_recorded(public_folder):
    source = f"""
        import optap, os
        with optap.range("parent"): pass
        if os.fork() == 0:
            os.setuid({NOBODY})
            with optap.range("worker"): os._exit(0)
        os.wait()
    """
    assert sorted(record_unharmed(python_script(public_folder, source)).rows("ranges", "name")) == ["parent", "worker"]


@pytest.mark.parametrize("mode", [0o755, 0o700], ids=["readable cache", "private cache"])
@pytest.mark.slow
def test_after_a_drop_from_root_the_loader_says_nothing(public_folder, own_cache, mode):
    session, variables = public_folder / "session", {"OPTAP_CACHE": own_cache}
    own_cache.chmod(mode)
    variables["POCL_CACHE_DIR"] = Path(tempfile.mkdtemp(dir=public_folder))
    shutil.chown(variables["POCL_CACHE_DIR"], NOBODY)
    program = compile_native(public_folder / "program", ROOT / "tests/commands/opens_opencl.c", "-lOpenCL")
    drop = [need_program("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    with running("-o", session, *drop, program, env=variables) as run:
        run.expect("waiting")
        wait_until(lambda: optap.load(session).integrity.unrecorded or len(optap.load(session).memory), "a sign of it")
        assert "ld.so" not in run.finish()[1]
    assert optap.load(session).integrity.finished == (mode == 0o755)


LAUNCH_SH = """
    set -eu
    [ -z "${LD_PRELOAD:-}" ] && export LD_PRELOAD=libresolv.so.2
    (set +u; PYTHONPATH=$PYTHONPATH:lib $PYTHON bin/prepare.py extended)
    PYTHONPATH=${PYTHONPATH:-$PWD} $PYTHON bin/prepare.py defaulted
    $PYTHON -I bin/alone.py isolated
    $PYTHON -E bin/alone.py ignoring
    export PYTHONPATH=.
    $PYTHON -m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1 bin/train.py 2>/dev/null
"""
JOB = {
    "shared.py": "SCALE = 2",
    "lib/own.py": "",
    "bin/prepare.py": """
        import os, sys, torch, shared
        with torch.profiler.record_function(sys.argv[1]):
            print(torch.ones(2) * shared.SCALE, os.environ["PYTHONPATH"], sys.path)
    """,
    "bin/alone.py": """
        import os, sys, torch
        with torch.profiler.record_function(sys.argv[1]):
            print(torch.ones(1), os.environ.get("LD_PRELOAD"), "libresolv" in open("/proc/self/maps").read())
    """,
    "bin/train.py": """
        import subprocess, sys, torch, shared
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        torch.manual_seed(rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, shared.SCALE))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
        if rank == 0:
            print(model.module.bias.tolist(), flush=True)
            subprocess.run([sys.executable, "bin/alone.py", "scrubbed"], env={"A": "1"}, check=True)
        torch.distributed.destroy_process_group()
    """,
}


@pytest.mark.slow
def test_a_two_rank_job_whose_script_uses_every_form(tmp_path):
    for name, text in {**JOB, "launch.sh": LAUNCH_SH}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    options = {"cwd": tmp_path, "env": {"PYTHON": sys.executable}}
    bare = execute(["bash", "launch.sh"], **options)
    done = profile(tmp_path, ["bash", "launch.sh"], **options)
    assert (bare.returncode, len(bare.stdout.splitlines())) == (0, 6)
    assert done.stdout == bare.stdout
    session = done.session
    assert {"extended", "defaulted", "isolated", "ignoring", "scrubbed"} <= set(session.ranges["name"])
    assert session.ops.query("name == 'aten::randn'")["rank_id"].value_counts().to_dict() == {0: 5, 1: 5}
    assert (session.integrity.finished, session.integrity.warnings) == (True, [])
