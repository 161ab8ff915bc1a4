import pytest

import optap
from optap.collectors.hijack.python.own_code import OwnCode, Site

STANDARD, INSTALLED = "/usr/lib/python3.12", "/env/lib/python3.12/site-packages"
GENERATED = f"/cache/ab/c{'a2' * 25}b.py"


def innermost(own_code, files):
    place = own_code.innermost([Site(file, 1, "<module>") for file in files])
    return None if place is None else files[place]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["/w/a.py", f"{INSTALLED}/torch/m.py", "/w/b.py", f"{INSTALLED}/x/y.py", f"{STANDARD}/json.py"], "/w/b.py"),
        (["/w/a.py", "/usr/lib/python3/dist-packages/yaml/a.py", "<frozen os>", "<string>"], "/w/a.py"),
        (["/w/a.py", GENERATED, "<eval_with_key>.3", optap.__file__, ""], "/w/a.py"),
        (["/w/a.py", "/src/editable/lib/model.py"], "/src/editable/lib/model.py"),
        (["<string>", f"{STANDARD}/json.py"], "<string>"),
        (["<stdin>", "<string>"], "<stdin>"),
        (["/env/bin/ipython", f"{INSTALLED}/IPython/a.py", "<ipython-input-1-ab>"], "<ipython-input-1-ab>"),
        (["<frozen runpy>", f"{INSTALLED}/app/__main__.py", f"{INSTALLED}/x/y.py"], f"{INSTALLED}/app/__main__.py"),
        (["/env/bin/app", f"{INSTALLED}/app/cli.py", f"{INSTALLED}/x/y.py"], f"{INSTALLED}/app/cli.py"),
        (["/env/bin/app", "<frozen importlib._bootstrap>"], "/env/bin/app"),
        ([f"{STANDARD}/threading.py", f"{INSTALLED}/tqdm/monitor.py"], None),
    ],
)
def test_the_innermost_frame_of_the_program_is_chosen(files, expected):
    assert innermost(OwnCode(), files) == expected


def test_an_installed_program_is_known_in_its_other_threads():
    own_code = OwnCode()
    innermost(own_code, ["/env/bin/app", f"{INSTALLED}/app/cli.py"])
    thread = [f"{STANDARD}/threading.py", f"{INSTALLED}/app/loop.py", f"{INSTALLED}/x/y.py"]
    assert innermost(own_code, thread) == f"{INSTALLED}/app/loop.py"
