import pytest

from optap.util.stacks import shown_path


@pytest.mark.parametrize(
    ("file", "shown"),
    [
        ("{cwd}/models/net.py", "models/net.py"),
        ("{cwd}-old/net.py", "{cwd}-old/net.py"),
        ("{cwd}/.venv/lib/python3.12/site-packages/torch/_ops.py", "torch/_ops.py"),
        ("/usr/lib64/python3.9/json/decoder.py", "json/decoder.py"),
        ("/srv/my-packages/net.py", "/srv/my-packages/net.py"),
    ],
)
def test_a_path_is_shown_from_its_library_or_the_working_folder(file, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert shown_path(file.format(cwd=tmp_path)) == shown.format(cwd=tmp_path)
