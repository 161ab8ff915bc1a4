"""Runs the commands that the README and docs/ show. A `sh` block is run; a `console` block can only be parsed."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import click
import pytest

from optap.cli.main import optap as commands
from support import OPTAP, ROOT, cli, execute, need_program, sample

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRAIN = (ROOT / "examples/train_transformer.py").read_text().replace("default=100", "default=14")

# Status 1 is a finding. Installing has tests of its own, and of a make target it is enough that it exists.
PRELUDE = f"""set -e
optap() {{ {shlex.join(OPTAP)} "$@" || {{ status=$?; [[ $status = 1 && $1 =~ diff|check|doctor ]]; }}; }}
make() {{ command make --dry-run -C {shlex.quote(str(ROOT))} "$@" >/dev/null; }}
pip() {{ :; }}
"""

# What a task page tells its reader to look for. The page must quote it, and its commands must still print it.
SHOWN = {
    "slow-step.md": ["[data_wait]", "slow_step.py:21 in Recordings.__getitem__", "examples/slow_step.py:26"],
    "what-if.md": ["normalize_each_row removed", "main thread"],
    "compare-runs.md": ["aten::linalg_vector_norm", "4,096", "above 10%"],
    "find-a-leak.md": ["grows by 1.01 MiB a step", "examples/leak.py:18", "asked for 278 TiB"],
    "debug-a-hang.md": ["ranks 0, 2 waited for rank 1", "outside any op within next batch", "hang.py:28 in train"],
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def having(language):
    return pytest.mark.parametrize("page", [it for it in PAGES if blocks(it, language)], ids=lambda page: page.name)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "train.py").write_text(TRAIN)
    cli("run", "-o", "run1", "--stacks", "--simulate", "H100", sys.executable, "train.py", cwd=folder, check=True)
    return folder / "run1"


def provide(folder, script, recorded):
    """What a page speaks of as something that the reader already has."""
    (folder / "train.py").write_text(TRAIN)
    shutil.copytree(ROOT / "examples", folder / "examples")
    samples = {
        "trace.json.gz": "kineto/h100_bert_small.json.gz",
        "rank-0.json.gz": "kineto/two_ranks/rank-0.json.gz",
        "rank-1.json.gz": "kineto/two_ranks/rank-1.json.gz",
        "traces": "kineto/two_ranks",
        "kernel_details.csv": "ascend/level1/kernel_details.csv",
    }
    for name in ("run1", "before", "after", *samples):
        first_use = re.search(rf"(-o )?(?<![\w/.-]){re.escape(name)}(?![\w.-])", re.sub(r"#.*", "", script))
        if first_use and not first_use[1]:
            (folder / name).symlink_to(sample(samples[name]) if name in samples else recorded)


@pytest.mark.slow
@having("sh")
def test_the_commands_of_a_page_run_in_order(page, recorded, tmp_path):
    script = "".join(blocks(page, "sh"))
    for program in {"clpeak", "mosquitto"} & set(script.split()):
        need_program(program)
    provide(tmp_path, script, recorded)
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
        **dict.fromkeys(("HOME", "XDG_RUNTIME_DIR", "XDG_STATE_HOME"), tmp_path),
    }
    done = execute([need_program("bash"), "-c", PRELUDE + script], cwd=tmp_path, env=env)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    for text in SHOWN.get(page.name, []):
        assert text in "".join(blocks(page, "text")) and text in done.stdout + done.stderr


@having("console")
def test_commands_that_cannot_run_here_at_least_parse(page):
    for line in "".join(blocks(page, "console")).replace("\\\n", " ").splitlines():
        if found := re.search(r"^(?:[\w@~-]*\$ (?:.* )?)?optap ([a-z][^|&>]*)", line):
            name, *words = shlex.split(found[1], comments=True)
            command = commands.get_command(click.Context(commands), name)
            assert command, line
            command.make_parser(click.Context(command, **command.context_settings)).parse_args(words)
