import gzip
import json
import sys

import pytest
from click.testing import CliRunner

import optap
from optap.cli.commands.check import check
from optap.kernel import Machine
from sanitizer.kernel_records import GM, alloc, begin, copy, write_records
from support import ROOT, assert_one_clear_line, cli, profile, python_script

RACY = ROOT / "examples/sanitizer/raw_race.py"
OVERRUN = [*alloc(GM, 32, filled=True), begin(), copy(("UB", 0), ("GM", GM), 2)]
BEGIN = json.dumps(begin())


def checked(*arguments):
    """Returns the exit status, stdout and stderr."""
    result = CliRunner().invoke(check, list(map(str, arguments)), standalone_mode=False, catch_exceptions=False)
    return result.return_value, result.stdout, result.stderr


def edit_status(session, **changes):
    manifest = json.loads((session / "session.json").read_text())
    for producer in manifest["session"]["producers"].values():
        producer["status"] |= changes
    (session / "session.json").write_text(json.dumps(manifest))


@pytest.fixture
def imported(tmp_path):
    from optap.ingest.importing import import_traces

    import_traces([write_records(tmp_path / "k.jsonl", OVERRUN)], tmp_path / "session")
    return tmp_path / "session"


def test_run_prints_the_fault_and_keeps_the_programs_status(tmp_path):
    done = profile(tmp_path, [sys.executable, RACY], flags=["--sanitize"])
    assert "error[raw_race]: read after write: no flag from MTE2 to V lies between them" in done.stderr
    assert 'raw_race.py:12: read by Abs on V, block 0\n    core.vector("Abs", result, tile)' in done.stderr
    assert "raw_race.py:11: write by DataCopy on MTE2, block 0\n" in done.stderr
    assert done.stderr.endswith("optap: 1 error (checked host-memory, memory, race, sync over 1 kernel launch)\n")
    assert done.session.devices.query("simulated")["name"].tolist() == ["Ascend910B2"]

    status, printed, _ = checked(done.session.path, "--format", "json")
    (row,) = json.loads(printed)
    expected = {
        "check": "race",
        "kind": "raw_race",
        "severity": "error",
        "kernel": "absolute",
        "block": 0,
        "repeats": 8,
    }
    expected |= {"space": "UB", "start": 0, "end": 512, "file": str(RACY), "line": 12, "other_line": 11}
    assert status == 1 and expected.items() <= row.items()
    assert checked(done.session.path, "--checks", "no-race")[0] == 0


@pytest.mark.slow
def test_a_small_ring_loses_nothing_and_the_session_knows_its_checks(tmp_path):
    source = """
        from optap.kernel import Machine

        def kernel(core, x):
            tile = core.buffer(16)
            for row in range(1500):
                core.copy(tile, x[row * 16 :][:16])
            if core.block == 0:
                core.copy(x[24000:], tile)
                core.set_cross_sync(x, pipe="MTE3")
            else:
                core.wait_cross_sync(x, pipe="MTE2")
        machine = Machine()
        x = machine.alloc(24016)
        machine.fill(x[:24000])
        machine.launch(lambda core: (kernel(core, x), core.block and core.copy(core.buffer(16), x[24000:])), blocks=2)
    """
    tiny = {"OPTAP_RING_BYTES": 1, "OPTAP_RING_WAIT_MS": 0}
    done = profile(tmp_path, python_script(tmp_path, source), flags=["--checks", "memory"], env=tiny)
    copies = done.session.mstx.query("line == 7")
    assert list(copies["src_address"] - copies["src_address"].min()) == [*range(0, 48000, 32)] * 2
    assert not done.session.mstx["kind"].str.contains("cross_sync").any()
    assert done.stderr.endswith("optap: no faults found (checked memory over 1 kernel launch)\n")
    status, _, said = checked(done.session.path)
    assert status == 2 and "not recorded for host-memory, race, sync" in said and "incomplete" in said
    assert checked(done.session.path, "--checks", "memory")[0] == 0


@pytest.mark.slow
def test_profile_checks_a_machine_that_was_made_before_it(tmp_path):
    machine = Machine()
    x = machine.alloc(16, filled=True)
    with optap.profile(sanitize=True) as session:
        machine.launch(lambda core: core.copy(core.buffer(32), x[:32]))
    assert list(session.check()["kind"]) == list(machine.check()["kind"]) == ["out_of_bounds"]


@pytest.mark.slow
def test_a_block_that_joins_a_run_sees_only_its_own_launches(tmp_path):
    source = """
        import optap
        from optap.kernel import Machine

        machine = Machine()
        x = machine.alloc(16, filled=True)
        machine.launch(lambda core: core.copy(core.buffer(32), x[:32]))
        with optap.profile() as session:
            machine.launch(lambda core: core.copy(core.buffer(32)[1:], x))
        import warnings; warnings.simplefilter("ignore")
        print(*session.check()["kind"])
    """
    assert profile(tmp_path, python_script(tmp_path, source), flags=["--sanitize"]).stdout == "misaligned\n"


@pytest.mark.slow
def test_without_sanitize_nothing_is_reported_and_the_session_is_not_clean(tmp_path):
    done = profile(tmp_path, [sys.executable, RACY])
    assert done.session.mstx.empty
    assert_one_clear_line(cli("check", done.session.path), "not recorded for checking")


@pytest.mark.parametrize(
    ("changes", "with_errors", "without", "said"),
    [
        ({}, 1, 0, "no faults found ("),
        ({"dropped": 3}, 2, 2, "3 records dropped"),
        ({"state": "interrupted"}, 1, 2, "unfinished"),
    ],
)
def test_a_session_with_records_missing_is_never_clean(imported, changes, with_errors, without, said):
    edit_status(imported, **changes)
    status, printed, _ = checked(imported)
    assert status == with_errors and "error[out_of_bounds]" in printed
    status, printed, messages = checked(imported, "--checks", "race")
    assert (status, printed) == (without, "") and said in messages


def test_a_report_that_could_not_be_read_is_shown_and_is_never_clean(tmp_path):
    status, printed, said = checked(write_records(tmp_path / "k.jsonl", [begin(), {"kind": "raw", "id": 4003}]))
    assert status == 2 and "unknown interface id 4003" in printed and "k.jsonl:2" in printed and "1 report" in said


def test_an_empty_frame_of_findings_keeps_its_columns_and_types(imported):
    some, none = (optap.load(imported).check(checks) for checks in ("memory", ["race", "sync"]))
    assert len(some) == 1 and none.empty and list(map(str, some.dtypes)) == list(map(str, none.dtypes))
    assert not [name for name in [*some.columns, *optap.load(imported).mstx.columns] if hasattr(type(some), name)]


def test_names_and_source_lines_cannot_act_on_the_terminal(tmp_path):
    (source := tmp_path / "k\x1b[2J.c").write_text("\x1b]0;title\x07 [bold]copy();\n")
    records = [begin(name="[red]\x1b[1m"), copy(("UB", 0), ("GM", 0), name="\x9b", file=str(source), line=1)]
    records.append(copy(("UB", 32), ("GM", 0), file="/dev/zero", line=1))
    printed = checked(write_records(tmp_path / "k.jsonl", records))[1]
    assert printed.replace("\n", "").isprintable() and r"\x07 [bold]copy();" in printed and r"[red]\x1b[1m" in printed


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gzip"])
def test_a_file_may_come_from_any_editor(tmp_path, encoding):
    records = [*OVERRUN[:3], OVERRUN[3] | {"src_address": hex(GM), "pc": None}]
    text = "\r\n\r\n".join(map(json.dumps, records))
    (path := tmp_path / "records").write_bytes(
        gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding)
    )
    assert optap.load(path).check()[["kind", "line", "start"]].to_numpy().tolist() == [["out_of_bounds", 7, GM + 32]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"kind": "data_copy"', "truncated"),
        ("[", "not a JSON array"),
        ("1", 'must be an object with a "kind"'),
        ('{"a":' * 100_000, "nested too deeply"),
        (" " * 2_000_000, "at most 1,048,576 characters"),
        ('{"kind": "datacopy"}', "did you mean data_copy"),
        ('{"kind": "data_copy"}', "needs burst_length, dst_address, dst_space, src_address, src_space"),
        ('{"kind": "free", "adress": 0}', "has no field 'adress': it has address"),
        ('{"kind": "free", "address": 1.5}', "address of free must be a whole number"),
        ('{"kind": "free", "address": true}', "not True"),
        ('{"kind": "free", "address": -1}', "from 0 to 18446744073709551615, not -1"),
        ('{"kind": "free", "address": 1e999}', "out of range"),
        (json.dumps(copy(("UB", 0), ("GM", 0), bursts=10**30)), "bursts of data_copy must be a whole number from 0 to"),
        ('{"kind": "pipe_barrier", "on_pipe": "v"}', "must be one of S, V"),
        ('{"kind": "pipe_barrier", "on_pipe": "V", "block": 1}', "no block 1 in a launch on 1 core"),
        ('{"kind": "pipe_barrier", "on_pipe": "V", "device": 1}', "outside any kernel"),
        ('{"kind": "kernel_end", "line": -4}', "line must be a whole number"),
        ('{"kind": "kernel_end", "file": 4}', "file must be text"),
        ('{"kind": "hcclv", "src_size": [1], "dst_size": [1, 2]}', "lists of one length"),
        ('{"kind": "raw", "id": 7, "hex": "0"}', "two hexadecimal digits"),
        ('{"kind": "device", "device": 2, "name": "H100"}', "name of an Ascend chip"),
        ('{"kind": "device"}', "named once, before"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_line_is_named(tmp_path, line, message):
    (path := tmp_path / "k.jsonl").write_text(f"{BEGIN}\n{line}\n")
    with pytest.raises(optap.OptapError) as raised:
        optap.load(path)
    assert str(raised.value).startswith(f"{path}, line 2: ") and message in str(raised.value)


def test_another_kind_of_log_beside_the_records_is_passed_over(tmp_path):
    (log := tmp_path / "metrics.jsonl").write_text('{"kind": "loss", "value": 1.5}\n')
    with pytest.raises(optap.OptapError, match="line 1: no kind of record is named 'loss'"):
        optap.load(log)
    write_records(tmp_path / "k.jsonl", OVERRUN)
    assert list(optap.load(tmp_path).check()["kind"]) == ["out_of_bounds"]


def test_an_unknown_check_is_refused(imported):
    with pytest.raises(optap.OptapError, match="no check is named 'races': choose from host-memory, memory, race"):
        checked(imported, "--checks", "races")
    with pytest.raises(optap.OptapError, match="leaves nothing to check"):
        checked(imported, "--checks", "race,no-race")


def test_a_files_host_records_get_the_host_memory_checks(tmp_path):
    def free(address):
        return {"kind": "free", "address": address}

    correct = [*alloc(GM, 32, filled=True), *alloc(2**63, 8), *alloc(64, 0), free(64), free(2**63)]
    assert checked(write_records(tmp_path / "k.jsonl", correct))[0] == 0
    overrun = {"kind": "host_write", "address": GM, "bytes": 33}
    faulty = [*alloc(GM, 32), overrun, free(GM + 8), free(GM), free(GM), overrun, free(8)]
    found = optap.load(write_records(tmp_path / "k.jsonl", faulty)).check().sort_values("line")
    assert list(zip(found["line"], found["kind"], strict=True)) == [
        (2, "copy_out_of_bounds"),
        (3, "invalid_free"),
        (5, "double_free"),
        (6, "use_after_free"),
        (7, "invalid_free"),
    ]
