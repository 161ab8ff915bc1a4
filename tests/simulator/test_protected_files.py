"""A run with made-up values leaves the user's files as they were."""

import os
import time

import pytest

from support import assert_one_clear_line, cli, execute, python_script

PROGRAM = """
    import os, pickle, shutil, subprocess, sys, time
    from os import remove as early_remove
    from pathlib import Path
    from optap.collectors.simulator.cuda.files import protect_files

    protect_files(sys.argv[1], time.time_ns() - 10**11)

    with open("run/old/model.pt", "wb") as file:
        pickle.dump(1, file)
    assert pickle.loads(Path("run/old/model.pt").read_bytes()) == 1
    with open("run/log.txt", "a") as file:
        file.write(" and more")
    assert Path("run/log.txt").read_text() == "precious and more"
    with open("run/train.log", "a") as file:
        file.write(" and more")
    Path("run/touched").touch()
    shutil.copy2("run/train.log", "run/touched")
    for name in ("touched", "empty", "from-the-future", "of-a-live-run.pt"):
        os.remove(f"run/{name}")
    os.close(os.open("run/state.json", os.O_WRONLY | os.O_TRUNC))
    Path("run/latest").write_text("through a link")

    Path("run/draft").write_text("atomic")
    os.replace("run/draft", "run/best")
    assert Path("run/best").read_text() == "atomic"
    os.rename("run/backed-up", "run/backed-up.bak")
    os.remove("run/backed-up.bak")
    os.remove("run/latest")
    os.symlink("new", "run/latest")

    os.mkdir("run/staging")
    Path("run/staging/model.pt").write_text("new")
    Path("run/staging/notes.txt").write_text("new")
    os.rename("run/staging", "run/new")
    assert os.path.isfile("run/new/model.pt") and Path("run/new/model.pt").read_text() == "new"

    assert sorted(os.listdir("run/new")) == sorted(path.name for path in Path("run/new").glob("*"))
    assert "model.pt" in os.listdir("run/new")
    shutil.copyfile("run/new/model.pt", "run/copied")
    os.mkdir("run/checkpoint-7")
    for name in ("config.json", "model.pth.tar"):
        Path("run/checkpoint-7", name).write_text("new")

    shutil.rmtree("run/old")
    os.makedirs("run/old")
    os.mkdir("run/temporary")
    Path("run/temporary/file").write_text("gone")
    shutil.rmtree("run/temporary")
    for harm in (
        lambda: early_remove("run/best"),
        lambda: os.system("true && rm -f run/bes*"),
        lambda: subprocess.run(["cp", "run/new/notes.txt", "run/best"]),
        lambda: subprocess.run("mv run/best run/other", shell=True),
    ):
        try:
            harm()
        except PermissionError as error:
            print(error)
    assert os.system("cp run/best run/new && rm run/new/best") == 0
"""


def test_old_files_outlast_every_way_of_saving_and_no_checkpoint_is_left(tmp_path):
    run, names = tmp_path / "run", ["old/model.pt", "old/other", "log.txt", "state.json", "best", "backed-up"]
    names += ["train.log", "touched", "empty", "from-the-future", "of-a-live-run.pt"]
    (run / "old").mkdir(parents=True)
    (run / "latest").symlink_to("old/other")
    for name in (*names, "latest"):
        (run / name).write_text("" if name == "empty" else "precious")
        os.utime(run / name, (time.time() - 1000,) * 2, follow_symlinks=False)
    os.utime(run / "latest", (time.time() - 1000,) * 2)
    os.utime(run / "from-the-future", (time.time() + 1000,) * 2)
    os.utime(run / "of-a-live-run.pt")
    done = execute([*python_script(tmp_path, PROGRAM), tmp_path / "scratch"], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"optap keeps a run with made-up values from changing {run / 'best'}\n" * 4
    found = {str(file.relative_to(run)): file.read_text() for file in run.rglob("*") if file.is_file()}
    others = {"new/notes.txt": "new", "train.log": "precious and more", "empty": ""}
    assert found == {**dict.fromkeys([*names, "latest"], "precious"), **others}
    assert not (run / "temporary").exists()


@pytest.mark.parametrize("flags", [["--no-compute"], ["--ranks", "2"]])
def test_the_flags_of_a_simulation_need_a_device(tmp_path, flags):
    assert_one_clear_line(cli("run", *flags, "true", cwd=tmp_path), "add --simulate DEVICE")
