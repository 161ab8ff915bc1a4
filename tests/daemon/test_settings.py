import re
import shutil
import tomllib

import msgspec
import pytest

from optap.daemon.settings import Settings, read_settings, split_host_port
from optap.errors import OptapError
from optap.transport.address import BrokerAddress
from support import ROOT, assert_one_clear_line, cli, execute, need_program

EXAMPLES = sorted((ROOT / "configs/deploy").glob("daemon*.toml"))


def read(folder, text):
    (folder / "daemon.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_settings(folder / "daemon.toml")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_are_valid(example):
    assert (read_settings(example) == Settings()) == (example.name == "daemon.toml")


def test_the_full_example_names_every_setting_and_its_numbers_are_the_defaults_or_have_none(tmp_path):
    text = re.sub(r"^# (\w+ = )", r"\1", (ROOT / "configs/deploy/daemon.toml").read_text(), flags=re.MULTILINE)
    shown, defaults = tomllib.loads(text), msgspec.to_builtins(Settings())
    read(tmp_path, text)
    assert shown.keys() == defaults.keys()
    for name, section in defaults.items():
        if isinstance(section, dict):
            assert shown[name].keys() == section.keys()
            assert all(default in (None, shown[name][key]) for key, default in section.items())


def test_paths_start_at_the_files_folder_whatever_editor_saved_it(tmp_path):
    settings = read(tmp_path, b'\xef\xbb\xbf[store]\r\npath = "kept"\r\nmax_age_days = 2\r\n')
    assert (settings.store_path, settings.store.max_age_days) == (tmp_path / "kept", 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[store]\nmax_age = 3", "no setting store.max_age: did you mean store.max_age_days?"),
        ("[retention]", "no setting retention: there are"),
        ('store = "/data"', "store: expected object, got str"),
        ("[store]\nmax_size_gib = -1", "store.max_size_gib: expected float > 0"),
        ("[store]\nmax_size_gib = nan", "store.max_size_gib"),
        ('[store]\nmax_age_days = "30d"', "store.max_age_days: expected float, got str"),
        ('[store]\npath = ""', "store.path: expected a path"),
        ("[store", "is not valid TOML"),
        (b"\xff\xfe[\0", "is not UTF-8"),
        ('[broker]\nurl = "http://x"', "is not a broker"),
        ('[broker]\nurl = "mqtt://me:s3cret@x"', "would show in process lists"),
        ('[broker]\nurl = "mqtt:me:s3cret@x"', "that URL is not a broker"),
        ('[broker]\npassword = "s3cret"', "did you mean broker.password_file?"),
        ('[broker]\nurl = "mqtt://me@x"\npassword_file = "absent"', "cannot read the password"),
        ('[broker]\nurl = "mqtts://x"\nca_file = "daemon.toml"', "holds no certificate"),
        ('[broker]\nurl = "mqtt://x"\nca_file = "a"', "needs a broker's URL that begins with mqtts"),
        ('[broker]\nurl = "mqtt://x"\n[listen]\ngroup = "g"', "is for the embedded broker"),
        ("[share]\nindex = 2\ncount = 2", "must be below share.count"),
        ("[share]\ncount = 2", "need one external broker"),
        ('[listen]\nusername = "u"', "set listen.tcp"),
        ('[listen]\ntcp = "host"', "not an address to listen on"),
        ('[listen]\ntcp = ":1"\nkey_file = "k"', "go together"),
    ],
)
def test_a_mistake_gets_one_line_with_its_cause(tmp_path, text, cause):
    with pytest.raises(OptapError) as raised:
        read(tmp_path, text).check()
    assert cause in str(raised.value) and not re.search("\n|s3cret", str(raised.value))


@pytest.mark.parametrize(
    ("address", "expected"), [("9464", ("127.0.0.1", 9464)), ("[::1]:0", ("::1", 0)), ("node-1:80", ("node-1", 80))]
)
def test_addresses_to_listen_on(address, expected):
    assert split_host_port(address) == expected


def test_local_is_the_users_own_daemon_or_else_the_systems(tmp_path, monkeypatch):
    own, system = tmp_path / "optap/broker.sock", tmp_path / "system/broker.sock"
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setattr("optap.transport.address.SYSTEM_SOCKET", system)
    for appears, expected in [(tmp_path / "other/file", own), (system, system), (own, own)]:
        appears.parent.mkdir()
        appears.touch()
        assert BrokerAddress.parse("local").host == str(expected)


def test_a_bad_session_name_is_refused_before_the_program_starts(tmp_path):
    assert_one_clear_line(cli("run", "--session", "../up", "touch", "ran", cwd=tmp_path), "is not a session name")
    assert not list(tmp_path.iterdir())


def test_systemd_accepts_the_unit(tmp_path):
    if not (analyze := shutil.which("systemd-analyze")):
        pytest.skip("systemd is not installed")
    unit = (ROOT / "configs/deploy/optap.service").read_text().replace("/usr/local/bin/optap", need_program("true"))
    (tmp_path / "optap.service").write_text(unit)
    done = execute([analyze, "verify", "--man=no", tmp_path / "optap.service"])
    assert done.returncode == 0 and "optap.service" not in done.stderr, done.stderr
