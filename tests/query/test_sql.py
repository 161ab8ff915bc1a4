import json
import sys

import pandas as pd
import pytest

import optap
from analysis.awkward import awkward
from analysis.building import EPOCH, rows
from optap.cli.main import optap as commands
from optap.records import FRAMES
from optap.store.snapshot import Snapshot
from store.sessions import FINISHED, device, open_sink, ops, store
from support import assert_one_clear_line, cli, execute, python_script, sample

HOSTILE = "=cmd()\x1b[2J [bold]"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return awkward(tmp_path_factory.mktemp("sql") / "session", 1, paused=True).directory


def run(capsys, *arguments):
    commands.main(["sql", *map(str, arguments)], standalone_mode=False)
    return capsys.readouterr()


def assert_same_rows(table, frame):
    assert list(table.columns) == list(frame.columns)
    assert sorted(rows(table), key=repr) == sorted(rows(frame), key=repr)


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("chosen", [{}, {"steps": [1, 3], "ranks": 0}, {"ranges": "forward"}, {"time": (0, 1e-7)}])
def test_each_table_is_its_frame(stored, chosen):
    session = optap.load(stored, **chosen)
    for name in FRAMES:
        assert_same_rows(session.sql(f"FROM {name}"), getattr(session, name))


def test_hardware_counters_are_columns():
    session = optap.load(sample("ascend/level1/kernel_details.csv"))
    kernels = session.kernels
    assert_same_rows(session.sql("FROM kernels"), kernels)
    counter = kernels.select_dtypes("float").std().idxmax()
    found = session.sql(f'SELECT count(*) FROM kernels WHERE "{counter}" > {kernels[counter].mean()}')
    assert rows(found) == [((kernels[counter] > kernels[counter].mean()).sum(),)]


def test_conditions_and_joins_agree_with_pandas(stored):
    session = optap.load(stored)
    joined = session.kernels.merge(session.ops, left_on="op", right_on="id", suffixes=("", "_op"))
    chosen = joined[joined["name_op"].isin(["aten::mm", "block"]) & joined["parent"].isna() & joined["finished"]]
    found = session.sql(
        "SELECT count(*), sum(k.duration_ns) FROM kernels k JOIN ops o ON k.op = o.id "
        "WHERE o.name IN ('aten::mm', 'block') AND o.parent IS NULL AND o.finished"
    )
    assert len(chosen) and rows(found) == [(len(chosen), chosen["duration_ns"].sum())]


def test_only_the_needed_columns_are_read(tmp_path, monkeypatch):
    session, read, scan = optap.load(store(tmp_path, ops(1, 10))), set(), Snapshot.scan

    def noting(self, frame, columns=None, *more, **options):
        read.update(columns if frame.name == "ops" else ())
        return scan(self, frame, columns, *more, **options)

    monkeypatch.setattr(Snapshot, "scan", noting)
    assert rows(session.sql("SELECT sum(self_ns) FROM ops WHERE start_ns > 500")) == [(250,)]
    assert read == {"self_ns", "start_ns"}


def test_a_running_session_is_queried_as_it_was_loaded_even_after_compaction(tmp_path):
    writer = open_sink(tmp_path)
    for first in range(0, 30, 10):
        writer.commit([ops(first, 10)], FINISHED)
    session, before = optap.load(tmp_path), set(tmp_path.glob("ops/*"))
    for first in range(30, 400, 10):
        writer.commit([ops(first, 10)], FINISHED)
    writer.close()
    assert not before <= set(tmp_path.glob("ops/*"))
    assert list(session.sql("SELECT id FROM ops")["id"]) == list(range(30))


def test_integers_stay_exact(build):
    for start in range(6):
        build.op("op", start, start + 1)
    found = build.load().sql(
        "SELECT sum(start_ns) FILTER (id < 5) AS fits, sum(start_ns) AS huge, max(start_ns) AS last FROM ops "
        "UNION ALL SELECT NULL, NULL, NULL"
    )
    assert rows(found) == [(3 * EPOCH + 3, 6 * EPOCH + 15, EPOCH + 5), (None, None, None)]
    assert found["fits"].dtype == pd.Int64Dtype()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELEC 1", 'syntax error at or near "SELEC"'),
        ("SELECT self_nss FROM ops", "self_ns"),
        ("FROM op", "there is no table op: the tables are devices, ops, "),
        ("FROM session", "there is no table session"),  # though Python has such a variable
        ("SELECT name::INT FROM ops", "Could not convert"),
        ("SELECT error(chr(27) || chr(10) || 'x')", r"\x1b x"),
        ("SELECT DATE 'infinity'", "out of range"),
        ("SELECT $1", "the query failed"),
        (" -- nothing", "the query is empty"),
        ("SELECT 1\0", "NUL"),
        ("SELECT '\udcff'", "not UTF-8"),
        (None, "takes the text of a query"),
    ],
)
def test_a_mistake_gets_one_line(stored, query, message):
    session = optap.load(stored)
    with pytest.raises(optap.OptapError) as raised:
        session.sql(query)
    assert message in str(raised.value) and str(raised.value).isprintable() and "LINE" not in str(raised.value)


def test_a_query_changes_no_file_and_loads_no_extension(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    session = optap.load(store(tmp_path / "s", ops(1, 10)))

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = files()
    for query in (
        "DELETE FROM ops",
        "COPY ops TO 's/session.json'",
        "ATTACH 's/new.db'",
        "EXPORT DATABASE 's'",
        "FROM 's/ops/*.parquet'",
        f"INSTALL spatial FROM '{tmp_path}'",
        "SET enable_external_access = true",
        "PRAGMA enable_profiling; PRAGMA profiling_output = 's/session.json'; SELECT 1",
        "SET log_query_path = 's/session.json'",
    ):
        with pytest.raises(optap.OptapError):
            session.sql(query)
    settings = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
    assert list(session.sql(settings)["value"]) == ["false", "false"]
    session.sql("DROP VIEW ops")
    assert files() == before and len(session.sql("FROM ops")) == 10


def test_a_damaged_file_is_named(tmp_path):
    session = optap.load(store(tmp_path, ops(1, 10)))
    [part] = tmp_path.glob("ops/*.parquet")
    part.write_bytes(part.read_bytes()[::-1])
    with pytest.raises(optap.OptapError, match=f"^{part} is damaged: its checksum is wrong$"):
        session.sql("SELECT count(*) FROM ops")


def test_the_command_prints_every_column_and_digit(stored, capsys):
    query = (
        "CREATE VIEW s AS FROM steps; SELECT step, min(start_ns) AS start_ns, NULL AS no, '' AS t FROM s GROUP BY ALL"
    )
    lines = run(capsys, stored, query + " ORDER BY 1", "--steps", "1-2", "--top", 1).out.splitlines()
    assert [line.split() for line in lines[::2]] == [["step", "start_ns", "no", "t"], ["1", str(EPOCH + 100), "NULL"]]
    assert lines[3:] == ["and 1 more row"]
    assert run(capsys, stored, "FROM kernels").out.split("\n")[0].split() == list(optap.load(stored).kernels.columns)


def test_names_stay_text_as_values_and_as_headings(tmp_path, capsys):
    session = store(tmp_path, ops(1, 1, name=HOSTILE))
    query = "PIVOT (SELECT name FROM ops) ON name USING first(name)"
    shown = HOSTILE.replace("\x1b", r"\x1b")
    assert run(capsys, session, query).out.splitlines()[::2] == [shown, shown]
    assert run(capsys, session, query, "--format", "csv").out.splitlines() == [f"'{shown}"] * 2
    assert json.loads(run(capsys, session, query, "--format", "json").out) == [{HOSTILE: HOSTILE}]


def test_every_type_can_be_written(stored, capsys):
    query = "SELECT [1, NULL] a, {'n': sum(2)} a, DATE '2026-01-02' b, 1.5 c, 'inf'::DOUBLE d, 2::HUGEINT << 70 e"
    [row] = json.loads(run(capsys, stored, query, "--format", "json").out)
    assert row == {"a": [1, None], "a_1": {"n": 2}, "b": "2026-01-02", "c": 1.5, "d": None, "e": 2**71}
    expected = f'"[1, null]","{{""n"": 2}}",2026-01-02,1.5,inf,{2**71}'
    assert run(capsys, stored, query, "--format", "csv").out.splitlines()[1] == expected


def test_simulated_times_and_losses_are_said(tmp_path, stored, capsys):
    simulated, output = store(tmp_path / "s", device(), ops(1, 3)), tmp_path / "out.csv"
    assert "simulated, not measured" in run(capsys, simulated, "SELECT 1 n", "--format", "csv", "-o", output).err
    assert output.read_text() == "n,simulated\n1,True\n"
    assert run(capsys, simulated, "SELECT 1").out.endswith("(simulated times)\n")
    assert "1 record dropped" in run(capsys, stored, "SELECT 1").err


def test_the_command_exits_with_2_on_a_mistake(stored):
    assert_one_clear_line(cli("sql", stored, "SELECT nothing FROM ops"), '"nothing"')


@pytest.mark.slow
@pytest.mark.lowest
def test_ctrl_c_stops_a_long_join(tmp_path):
    program = """
        import os, signal, sys, optap
        from optap.store.snapshot import Snapshot
        scan = Snapshot.scan
        def interrupting(self, frame, *more, **options):
            yield from scan(self, frame, *more, **options)
            if frame.name == "ops":
                os.kill(os.getpid(), signal.SIGINT)
        Snapshot.scan = interrupting
        signal.signal(signal.SIGINT, signal.default_int_handler)
        optap.load(sys.argv[1]).sql("SELECT count(*) FROM ops, range(10000000000000) WHERE hash(id + range) = 1")
    """
    done = execute([*python_script(tmp_path, program), store(tmp_path / "s", ops(1, 1000))])
    assert done.stderr.splitlines()[-1] == "KeyboardInterrupt"


@pytest.mark.slow
def test_duckdb_is_imported_only_for_sql(stored):
    program = f"import optap, sys; optap.load({str(stored)!r}).op_summary(); assert 'duckdb' not in sys.modules"
    execute([sys.executable, "-c", program], check=True)
