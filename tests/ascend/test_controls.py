"""The rest of the simulated runtime that CANN's basic samples use. The checks of each part are in controls.c."""

import pytest

from ascend.ascend_programs import HERE
from ascend.simulated import run_simulated


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return run_simulated(tmp_path_factory.mktemp("controls"), HERE / "controls.c", libraries=["nnopbase", "opapi"])


def test_every_part_holds(recording):
    parts = ["errors", "facts", "device", "streams", "values", "random_numbers", "operators", "notifications"]
    assert recording.done.stdout.split() == parts


def test_each_accepted_dsa_task_is_one_kernel(recording):
    assert recording.rows("kernels", "name", "random_dtype", "seed", "random_count")[:3] == [
        ("DSARandomNormal", "float32", 9, 4096),
        ("DSAGenBitMask", "float32", 1, 64),
        ("Add", None, None, None),
    ]
