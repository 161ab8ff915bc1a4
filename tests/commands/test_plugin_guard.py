"""What another package's collector can do wrong, and that it harms only itself."""

import sys
from contextlib import contextmanager
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner

import optap
from optap.cli.commands.doctor import doctor
from optap.collectors.hijack import taps
from optap.errors import OptapWarning
from optap.plugins import Collector, Harvest, Options, discovery
from optap.plugins.guard import guarded
from optap.records import TRANSFERS, Batch


def collector(**methods):
    return guarded("toy", SimpleNamespace(load=lambda: type("Toy", (Collector,), methods)), 1)(Options())


def transfers(rows=1, **columns):
    usual = {"direction": "fill", "timing": "device", "start_ns": 1, "duration_ns": 1}
    return TRANSFERS.batch(rows, **dict.fromkeys(("device", "stream", "rank_id", "pid"), 0) | usual | columns)


def install(monkeypatch, name, value, group):
    installed = discovery._installed()
    ours = [entry for kind in ("collectors", "importers") for entry in installed.select(group=f"optap.{kind}")]
    others = EntryPoints([*ours, EntryPoint(name, value, group)])
    monkeypatch.setattr(discovery, "_installed", lambda: others)


def test_a_row_with_an_impossible_time_costs_only_itself():
    rows = transfers(4, start_ns=[1, -1, 2**62, 4], duration_ns=[-5, 1, 1, 7])
    harvest = collector(collect=lambda *_: Harvest([rows], invalid=1)).collect(False)
    assert (harvest.batches[0].table["start_ns"].to_pylist(), harvest.invalid) == ([4], 4)


def test_what_it_returns_is_left_as_it_is_and_can_be_sent():
    kept = Harvest([transfers(), transfers(0)], dropped=np.int64(2), warnings=["bad \udcff name"])
    toy = collector(collect=lambda *_: kept)
    for harvest in (toy.collect(False), toy.collect(True)):
        assert harvest.batches[0].table["device"].to_pylist() == [1 << 48]
        assert msgspec.json.encode([harvest.dropped, harvest.warnings]) == rb'[2,["bad \\xff name"]]'


@pytest.mark.parametrize(
    ("collect", "cause"),
    [
        (lambda *_: {}["ts"], f"'ts' (KeyError at {__file__}:"),
        (lambda *_: transfers(stream=None), f"column stream needs a value in every row (ValueError at {__file__}:"),
        (lambda *_: sys.exit("no licence"), "no licence (SystemExit at"),
        (lambda *_: [transfers()], "collect must return a Harvest, not list"),
        (lambda *_: Harvest([transfers().table]), "must come from a frame"),
        (lambda *_: Harvest([Batch(TRANSFERS, pa.table({"start_ns": [1]}))]), "field names"),
        (lambda *_: Harvest([transfers(op=2**60)]), "op of transfers must be from 0 to 2^48"),
        (lambda *_: Harvest(dropped=-1), "cannot count -1 records"),
    ],
)
def test_one_that_fails_is_closed_and_the_cause_is_told_once(collect, cause):
    closed = []
    toy = collector(collect=collect, close=lambda _self: closed.append(True))
    (warning,) = toy.collect(False).warnings
    assert warning.startswith("the toy collector failed and is switched off: ") and cause in warning
    assert toy.collect(True) == Harvest()
    toy.close()
    assert closed == [True]


@pytest.mark.parametrize(("value", "after"), [(Path("/log"), {"LOG": "/log"}), (1, {"A": "a"}), ("\0", {"A": "a"})])
def test_the_program_gets_all_of_its_edits_to_the_environment_or_none(value, after):
    def prepare(_self, environment):
        del environment["A"]
        environment["LOG"] = value

    collector(prepare=prepare).prepare(environment := {"A": "a"})
    assert environment == after


def test_inside_the_program_it_can_neither_raise_nor_swallow():
    @contextmanager
    def attach(_options):
        try:
            yield
        finally:
            raise OSError("no driver")

    toy = collector(attach=attach)
    with pytest.warns(OptapWarning, match="not detach: no driver"), pytest.raises(KeyError), toy.attach(Options()):
        raise KeyError
    with pytest.warns(OptapWarning, match="not attach"), collector(attach=lambda _: 1 / 0).attach(Options()):
        pass


class ToyImporter:
    def __init__(self, paths):
        self.rows = len(paths[0].read_text().splitlines())

    @staticmethod
    def recognizes(paths):
        return paths[0].suffix == ".toy"

    def harvests(self):
        yield Harvest([transfers(self.rows)])


def test_another_packages_importer_reads_its_own_files_and_leaves_the_rest(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "toy", SimpleNamespace(Importer=ToyImporter))
    install(monkeypatch, "toy", "toy:Importer", "optap.importers")
    for name in ("a.toy", "a.txt"):
        (tmp_path / name).write_text("one\ntwo\n")
    assert len(optap.load(tmp_path / "a.toy").transfers) == 2
    with pytest.raises(optap.OptapError, match="is not an optap session or a PyTorch"):
        optap.load(tmp_path / "a.txt")


def test_a_broken_importer_is_passed_over(monkeypatch, tmp_path):
    install(monkeypatch, "toy", "no_such_module:Importer", "optap.importers")
    with pytest.warns(OptapWarning, match="toy importer failed"), pytest.raises(optap.OptapError, match="not exist"):
        optap.load(tmp_path / "a.toy")


def test_no_package_takes_the_place_of_optaps_collector(monkeypatch):
    install(monkeypatch, "hijack", "builtins:str", "optap.collectors")
    assert [collector.__name__ for collector in discovery.collectors()][:1] == ["HijackCollector"]
    assert list(discovery.of_other_packages()) == ["builtins.hijack collector"]


def test_doctor_names_one_that_cannot_be_imported(monkeypatch):
    install(monkeypatch, "toy", "absent_package:Toy", "optap.collectors")
    monkeypatch.setattr(taps, "all_taps", list)
    done = CliRunner().invoke(doctor, standalone_mode=False)
    assert done.return_value == 1 and "toy collector  FAILS      absent_package:Toy cannot be imported" in done.output
