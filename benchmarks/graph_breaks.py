"""What optap says that a graph break costs, beside what removing it gains: python benchmarks/graph_breaks.py

Each function is compiled with its break and without. The two take turns, and their median calls are compared.
"""

import subprocess
import sys
import tempfile
import types
from pathlib import Path

ROUNDS, CALLS = 10, 30


def workload():
    import torch

    import optap

    torch.set_num_threads(1)
    small, large = torch.randn(32, 64), torch.randn(1 << 21)
    weight = torch.randn(64, 64, requires_grad=True)

    def layer(x, breaks):
        x = torch.relu(x @ weight)
        if breaks:
            torch._dynamo.graph_break()
        return x * 0.1

    def layers(x, breaks):
        for _ in range(4):
            x = layer(x, breaks)
        return x

    def split(x, breaks):
        x = x * 2 + 1
        if breaks:
            torch._dynamo.graph_break()
        return x * 2 + 1

    def waves(x, breaks):
        x = x.sin()
        if breaks:
            torch._dynamo.graph_break()
        return x.sin()

    def eager(x, breaks):
        for _ in range(20):
            x = x * 0.5 + 1
            if breaks:
                torch._dynamo.graph_break()
        return x

    def both(function):
        """Dynamo keeps what it knows with the code, and never again compiles code that has fallen back."""
        copy = types.FunctionType(function.__code__.replace(), globals(), closure=function.__closure__)
        whole, broken = (torch.compile(each, dynamic=False) for each in (function, copy))
        return lambda x, breaks: (broken if breaks else whole)(x, breaks)

    layers, split, waves, eager = map(both, (layers, split, waves, eager))
    cases = {
        "training, a break in each layer": lambda breaks: layers(small, breaks).sum().backward(),
        "a small kernel split": lambda breaks: split(small, breaks),
        "a large kernel split": lambda breaks: split(large, breaks),
        "a large kernel of sines split": lambda breaks: waves(large, breaks),
        "a loop that runs eagerly": lambda breaks: eager(small, breaks),
    }
    for name, call in cases.items():
        call(False), call(True)
        for _ in range(ROUNDS):
            for breaks in (False, True):
                for _ in range(CALLS):
                    with optap.range(f"{name}|{breaks}"):
                        call(breaks)


def main():
    import optap
    from optap.analysis.graph_breaks import break_costs, read_compilations
    from optap.query.intervals import Intervals, bounds

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "session")
        command = [Path(sys.executable).with_name("optap"), "run", "-o", path, "--", sys.executable, __file__, "run"]
        subprocess.run(command, check=True, capture_output=True)
        session = optap.load(path)
        calls = session.ranges[session.ranges["name"].str.contains("|", regex=False)]
        lost = break_costs(session.query, read_compilations(session.query))
        calls = calls.assign(lost_ns=Intervals.of(lost).within(*bounds(calls)))
    medians = calls.groupby("name", observed=True)[["duration_ns", "lost_ns"]].median() / 1000
    print(f"{'microseconds a call':34}{'broken':>9}{'whole':>9}{'gain':>9}{'estimate':>9}")
    for name in dict.fromkeys(name.partition("|")[0] for name in calls["name"]):
        (broken, lost), (whole, _) = medians.loc[f"{name}|True"], medians.loc[f"{name}|False"]
        print(f"{name:34}{broken:9.0f}{whole:9.0f}{broken - whole:9.0f}{lost:9.0f}")


if __name__ == "__main__":
    workload() if sys.argv[1:] else main()
