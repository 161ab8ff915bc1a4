import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optap.util.masking import mask_command

CASES = [
    ("python train.py --token hunter2 --lr 3e-4 --epochs=10", "python train.py --token *** --lr 3e-4 --epochs=10"),
    ("python train.py --anything hunter2 --k=hunter2 hunter2", "python train.py --anything *** --k=*** ***"),
    ("python train.py postgres://me:hunter2@db/x --db=mysql://me:hunter2@db", "python train.py *** --db=***"),
    ("python train.py lr=0.1 wandb.key=hunter2 --db hunter=2x", "python train.py lr=0.1 wandb.key=*** --db ***"),
    (
        "python train.py --pin 1234 --password=42 --max-tokens 9",
        "python train.py --pin *** --password=*** --max-tokens 9",
    ),
    ("python train.py 4111111111111111 --account 123456789 7", "python train.py *** --account *** 7"),
    ("python train.py --password --hunter aHVudGVyMg==", "python train.py --password *** ***"),
    (
        "python t.py --trust-remote-code --n 8 --use-token hunter2",
        "python t.py --trust-remote-code --n 8 --use-token ***",
    ),
    ("python -u -X dev -m pkg.train hunter2", "python -u -X *** -m pkg.train ***"),
    ("python -c 'login(\"hunter2\")' hunter2.py", "python -c *** ***"),
    ("python -chunter2 hunter2", "python -c*** ***"),
    ("bash -c 'python train.py --token hunter2'", "bash -c ***"),
    ("bash -ec hunter2", "bash -e*** ***"),
    ("bash 'A=hunter2 python train.py'", "bash A=***"),
    ("bash -eu launch.sh hunter2", "bash -eu launch.sh ***"),
    ("env HF_TOKEN=hunter2 OMP_NUM_THREADS=4 ./train", "env HF_TOKEN=*** OMP_NUM_THREADS=4 ./train"),
    ("env API_KEY=1234 A=hunter2 python t.py", "env API_KEY=*** A=*** python t.py"),
    ("mysql -phunter2 -p1234 -n4 -v", "mysql -p*** -p*** -n4 -v"),
    ("timeout 10s train hunter2", "timeout *** train ***"),
    ("torchrun --nnodes 2 --rdzv-id hunter2 t.py hunter2", "torchrun --nnodes 2 --rdzv-id *** t.py ***"),
    ("mpirun -np 2 -x TOKEN=hunter2 python t.py", "mpirun -np 2 -x TOKEN=*** python t.py"),
    ("uv run https://me:hunter2@host/t.py", "uv run ***"),
]


@pytest.mark.parametrize(("command", "shown"), CASES)
def test_only_what_cannot_be_a_secret_is_kept(command, shown):
    assert mask_command(shlex.split(command)) == shown.split()


@pytest.mark.parametrize("shown", [shown for _, shown in CASES])
def test_a_masked_command_stays_as_it_is(shown):
    assert mask_command(shown.split()) == shown.split()


@pytest.mark.slow
@given(st.lists(st.text(max_size=6) | st.sampled_from(["python", "bash", "env", "-m", "-X", "uv", "run", "--"])))
def test_any_words_can_be_masked(words):
    assert len(mask_command(words)) == len(words)
