"""Split into partitions, on threads or on a cluster, every summary equals that of the whole."""

import pytest
from pandas.testing import assert_frame_equal

import optap
from analysis.awkward import awkward
from optap.ingest.importing import import_traces
from optap.query import partitions
from optap.query.engines import Threads
from optap.reports.catalog import REPORTS
from support import sample

pytestmark = pytest.mark.filterwarnings("ignore::optap.OptapWarning")

SUMMARIES = {name: lambda session, report=report: report.run(session.query) for name, report in REPORTS.items()}
# These need frames that an awkward session lacks. test_stack_samples.py cuts samples into partitions.
EMPTY = {
    "prediction",
    "compile",
    "fusion",
    "python-line",
    "function",
    "thread",
    "request",
    "memory-line",
    "oom",
    "oom-holder",
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return awkward(tmp_path_factory.mktemp("partitions") / "session", 1, paused=True).directory


def cut_small(monkeypatch, rows):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", rows)
    monkeypatch.setattr(partitions, "_ID_PAGE_BITS", 3)


def assert_partitions_add_up(session, summaries, monkeypatch, rows):
    wholes = [summary(session) for summary in summaries]
    cut_small(monkeypatch, rows)
    for summary, whole in zip(summaries, wholes, strict=True):
        assert_frame_equal(summary(session), whole, check_exact=True)
    return wholes


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("name", sorted(SUMMARIES.keys() - EMPTY))
def test_partitions_add_up_to_the_whole(stored, name, monkeypatch):
    counts, fold = [], Threads.fold
    monkeypatch.setattr(Threads, "fold", lambda *given: counts.append(len(given[2])) or fold(*given))
    rows = 4 if name in ("kernel", "type", "call", "transfer") else 40
    [whole] = assert_partitions_add_up(optap.load(stored), [SUMMARIES[name]], monkeypatch, rows)
    assert len(whole) and (max(counts, default=0) > 1 or name in ("collective", "path"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("chosen", [{}, {"steps": [1, 3], "ranks": 0}, {"time": (5e-8, 3e-7)}, {"ranges": "forward"}])
def test_partitions_of_other_sessions_and_of_their_parts_add_up(seed, chosen, tmp_path, monkeypatch):
    session = awkward(tmp_path / "session", seed, paused=seed % 2).load(**chosen)
    assert_partitions_add_up(session, SUMMARIES.values(), monkeypatch, 50)


def test_a_range_owns_the_backward_pass_though_its_thread_launches_only_in_another_partition(build, monkeypatch):
    build.range("backward", 100, 200)
    build.kernel("forward", 20, 21, build.op("aten::mm", 0, 10))
    build.kernel("backward", 150, 157, build.op("autograd::engine::run", 110, 190, tid=2))
    cut_small(monkeypatch, 1)
    assert list(build.load().range_summary()["device_ns"]) == [7]


def test_a_free_is_not_taken_for_one_that_was_lost_in_an_earlier_partition(build, monkeypatch):
    for at, (event, size) in enumerate([("alloc", 100), ("alloc", 20), ("free", 20), ("free", 20), ("alloc", 3)]):
        build.memory(event, at, address=1, bytes=size)
    cut_small(monkeypatch, 1)
    assert list(build.load().memory_timeline()["bytes"]) == [100, 120, 100, 103]


@pytest.mark.slow
@pytest.mark.parametrize("trace", ["kineto/two_ranks", "kineto/v100_training.json.gz", "ascend/timeline"])
def test_partitions_of_real_traces_add_up(trace, tmp_path, monkeypatch):
    import_traces([sample(trace)], tmp_path)
    session = optap.load(tmp_path)
    assert_partitions_add_up(session, SUMMARIES.values(), monkeypatch, len(session.kernels) // 3)


@pytest.mark.slow
def test_a_cluster_of_two_workers_gives_the_local_results(stored, monkeypatch):
    from distributed import Client, LocalCluster, get_task_stream

    wholes = [summary(optap.load(stored)) for summary in SUMMARIES.values()]
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 40)
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        with get_task_stream(client) as tasks:
            for summary, whole in zip(SUMMARIES.values(), wholes, strict=True):
                assert_frame_equal(summary(optap.load(stored, cluster=client)), whole)
        assert len({task["worker"] for task in tasks.data}) == 2
        assert_frame_equal(optap.load(stored, cluster=cluster.scheduler_address).op_summary(), wholes[0])


def test_what_is_no_cluster_is_refused(stored):
    with pytest.raises(optap.OptapError, match="Dask client"):
        optap.load(stored, cluster=2)
