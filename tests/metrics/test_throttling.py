import pytest

from analysis.building import EPOCH, Build
from optap.query.intervals import Intervals
from optap.reports.throttling import throttling_lines

S = 10**9
BUSY = {"utilization_percent": 95, "clock_mhz": 1900, "max_clock_mhz": 2100, "power_watts": 690, "throttle_reasons": ""}
BUSY |= {"power_limit_watts": 700, "temperature_celsius": 88}
HOT = {"clock_mhz": 950, "throttle_reasons": "hardware_slowdown,thermal"}
CAPPED = {"clock_mhz": 1680, "throttle_reasons": "power_cap"}


def session(folder, *readings, **chosen):
    """Ten steps of a second on two ranks. The readings are rank 1's, one in the middle of each step."""
    build = Build(folder / "session")
    for rank in (0, 1):
        place = {"rank_id": rank, "pid": rank + 1}
        build.device(device=rank, ordinal=rank, uuid=f"GPU-{rank}", **place)
        for step, changes in enumerate(readings * (10 // len(readings))):
            build.step(step, step * S, (step + 1) * S, **place)
            build.kernel("gemm", step * S, (step + 1) * S, device=rank, **place)
            build.add("metrics", step * S + S // 2, 0, device=rank, **place, **BUSY | (changes if rank else {}))
    return build.load(**chosen)


def lines(loaded, first_s=0, last_s=10):
    examined = Intervals.between([EPOCH + int(first_s * S)], [EPOCH + int(last_s * S)])
    return list(throttling_lines(loaded.query, examined))


def test_the_verdict_names_a_throttled_gpu_of_any_rank(tmp_path):
    loaded = session(tmp_path, {}, HOT)
    assert (
        "Clock    GPU 1 of rank 1 on host was throttled by heat (88 C) in 5 of 9 readings with work: "
        "its clock fell 50%, from 1,900 to 950 MHz"
    ) in loaded.explain().attrs["verdict"].splitlines()
    assert not lines(loaded, 2, 3) and not lines(loaded, 2.6, 2.7) and "1 of 1 reading" in lines(loaded, 3.6, 3.7)[0]
    assert not lines(session(tmp_path, {}, ranks=0))
    figure = loaded.plot.timeline()
    [marks] = (trace for trace in figure.data if trace.name == "throttled")
    assert list(marks.x) == [1.5, 3.5, 5.5, 7.5, 9.5] and set(marks.text) == {"thermal"}
    assert [it.text for it in figure.layout.annotations] == [
        "GPU utilization",
        "GPU power",
        "GPU clock",
        "GPU temperature",
    ]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            CAPPED,
            "its power limit (700 W) in 10 of 10 readings with work: its clock fell 20%, from its maximum of 2,100",
        ),
        (HOT | {"utilization_percent": None}, "fell 55%"),  # as under MIG
        (HOT | {"clock_mhz": None}, "how far its clock fell is unknown"),
        ({"clock_mhz": 210, "utilization_percent": 0, "throttle_reasons": "power_cap"}, None),
        ({"clock_mhz": 210, "utilization_percent": None, "throttle_reasons": "idle,power_cap"}, None),
        (CAPPED | {"utilization_percent": 20, "power_watts": 90}, None),
        (CAPPED | {"clock_mhz": 2070}, None),
        ({"throttle_reasons": "reliability"}, None),
        ({"clock_mhz": 900, "throttle_reasons": None}, None),
    ],
)
def test_only_a_working_gpu_whose_clock_fell_is_a_finding(tmp_path, changes, said):
    assert [said in line for line in lines(session(tmp_path, changes))] == [True] * bool(said)
