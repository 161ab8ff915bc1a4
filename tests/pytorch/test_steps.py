"""The steps of real loops. Each runs in a process of its own, and marks what it expects with ranges."""

import json

import pyarrow.parquet as pq
import pytest

from support import profile, python_script

PROGRAM = """
    import gc, itertools, json, os, sys, warnings
    import torch
    from torch.profiler import record_function as mark
    from torch.utils.data import DataLoader
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    x = torch.ones(2, 4)

    def layers(*optimizers):
        made = [torch.nn.Linear(4, 4) for _ in optimizers]
        return made, [kind(layer.parameters(), lr=0.1) for kind, layer in zip(optimizers, made)]

    def loader(batches, **how):
        return DataLoader(torch.ones(batches, 4), **how)

    def train(layer, optimizer, batch=x):
        optimizer.zero_grad()
        layer(batch).sum().backward()
        optimizer.step()

    def two_optimizers(leave=lambda: None):
        (a, b), optimizers = layers(torch.optim.SGD, torch.optim.SGD)
        for _ in range(10):
            mark_iteration()
            b(a(x)).sum().backward()
            [optimizer.step() for optimizer in optimizers]
        leave()

    def two_optimizers_and_os_exit():
        two_optimizers(lambda: os._exit(0))

    def two_optimizers_killed():
        two_optimizers(lambda: os.kill(os.getpid(), 9))

    def three_with_accumulation():
        (a, b, c), optimizers = layers(torch.optim.SGD, torch.optim.Adam, torch.optim.SGD)
        for number, batch in enumerate(loader(12)):
            if number % 3 == 0:
                mark_iteration()
            c(b(a(batch))).sum().backward()
            if number % 3 == 2:
                [optimizer.step() for optimizer in optimizers]

    def gan():
        (critic, generator), (for_critic, for_generator) = layers(torch.optim.Adam, torch.optim.Adam)
        for number, batch in enumerate(loader(9)):
            mark_iteration()
            train(critic, for_critic, batch)
            if number % 3 == 2:
                with mark("generator"):
                    train(generator, for_generator)

    def turns_on_each_batch(order, iteration):
        pairs = [*zip(*layers(torch.optim.SGD, torch.optim.SGD))]
        for batch in loader(4):
            for turn, which in enumerate(order):
                if turn % iteration == 0:
                    mark_iteration()
                with mark("turn"):
                    train(*pairs[int(which)], batch)

    def critic_thrice():
        turns_on_each_batch("0001", 4)

    def generator_first():
        turns_on_each_batch("100", 3)

    def critic_before_and_after():
        turns_on_each_batch("010", 3)

    def inner_epochs():
        turns_on_each_batch("010101", 2)

    def inner_epochs_of_one_optimizer():
        turns_on_each_batch("000", 1)

    def long_inner_loop():
        turns_on_each_batch("0" * 70, 1)

    def in_order(*iterations, fetching=""):
        # A small letter steps on the last backward pass. After a dot, and each of `fetching`, comes a new batch.
        pairs = dict(zip("DGH", zip(*layers(*[torch.optim.SGD] * 3))))
        batches = (batch for _ in itertools.count() for batch in loader(4))
        for turns in iterations:
            mark_iteration()
            for turn in turns:
                batch = next(batches) if turn in "." + fetching else x
                if turn != ".":
                    with mark("turn"):
                        train(*pairs[turn], batch) if turn.isupper() else pairs[turn.upper()][1].step()

    def each_twice_on_a_batch():
        turns_on_each_batch("0011", 4)

    def critic_fetches():
        in_order(*["DDDG"] * 5, fetching="D")

    def both_fetch():
        in_order(*["GDD"] * 5, fetching="DG")

    def every_third_iteration():
        pairs = [*zip(*layers(*[torch.optim.SGD] * 3))]
        for number in range(12):
            mark_iteration()
            train(*pairs[0])
            if number % 3 == 2:
                train(*pairs[1])

    def critic_in_an_inner_loop():
        pairs = [*zip(*layers(*[torch.optim.SGD] * 3))]
        for _ in range(4):
            mark_iteration()
            for _ in range(5):
                train(*pairs[0])
            train(*pairs[1])
            train(*pairs[2])

    def each_written_twice():
        critic, generator = zip(*layers(torch.optim.SGD, torch.optim.SGD))
        for _ in range(4):
            mark_iteration()
            train(*critic)
            train(*critic)
            train(*generator)
            train(*generator)

    def in_backward_hooks():
        model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(40)])
        optimizers = {parameter: torch.optim.SGD([parameter]) for parameter in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda it: optimizers[it].step())
        for _ in range(4):
            mark_iteration()
            model(x).sum().backward()

    def closures():
        [layer, _], [optimizer, _] = layers(torch.optim.LBFGS, torch.optim.SGD)
        def closure():
            optimizer.zero_grad()
            for batch in loader(2):
                (loss := layer(batch).square().sum()).backward()
            return loss
        for _ in range(3):
            mark_iteration()
            optimizer.step(closure)

    def one_phase_after_another():
        for layer, optimizer in zip(*layers(torch.optim.SGD, torch.optim.Adam)):
            for _ in range(3):
                mark_iteration()
                train(layer, optimizer)

    def new_optimizer_each_time():
        kept = layers(torch.optim.SGD)
        for _ in range(5):
            mark_iteration()
            [layer], [optimizer] = layers(torch.optim.SGD)
            train(layer, optimizer)

    def evaluation():
        layer, batches = torch.nn.Linear(4, 4), loader(6, num_workers=1)
        next(iter(loader(3)))
        with torch.no_grad():
            for batch in batches:
                mark_iteration()
                layer(batch)

    def evaluation_of_pairs_cut_short():
        for first, second in itertools.islice(zip(loader(9), loader(9)), 4):
            mark_iteration()
            first + second

    def validating(validation, mode):
        [layer], [optimizer] = layers(torch.optim.SGD)
        for _ in range(2):
            for batch in loader(3):
                mark_iteration()
                train(layer, optimizer, batch)
            with mode():
                for batch in validation():
                    with mark("no step"):
                        layer(batch)

    def validation():
        validating(lambda: loader(4), torch.no_grad)

    def validation_with_gradients():
        validating(lambda: loader(4), torch.enable_grad)

    def validation_cut_short():
        batches = loader(9, num_workers=1, persistent_workers=True)
        validating(lambda: itertools.islice(batches, 3), torch.no_grad)

    def whole_loader_in_each_step():
        [layer], [optimizer] = layers(torch.optim.SGD)
        for _ in range(3):
            mark_iteration()
            sum(layer(batch).sum() for batch in loader(4)).backward()
            optimizer.step()

    def compiled(kinds, schedule=False, whole=False):
        made, optimizers = layers(*kinds)
        def update():
            for optimizer in optimizers:
                optimizer.step()
        def iterate():
            sum(layer(x).sum() for layer in made).backward()
            update()
        if whole:
            iterate = torch.compile(iterate, backend="aot_eager")
        else:
            update = torch.compile(update, backend="eager")
        for _ in range(5):
            mark_iteration()
            iterate()
            optimizers[0].param_groups[0]["lr"] *= 0.5 if schedule else 1

    class Plain(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= parameter.grad

    def compiled_optimizer():
        compiled([torch.optim.Adam])

    def two_compiled_optimizers():
        compiled([torch.optim.SGD, torch.optim.SGD])

    def compiled_iteration():
        compiled([torch.optim.SGD], whole=True)

    def compiled_without_graph_breaks():
        compiled([Plain, Plain])

    def compiled_until_it_falls_back():
        torch._dynamo.config.recompile_limit = 2
        compiled([torch.optim.Adam], schedule=True)

    def mark_iteration():
        with mark("iteration"): pass

    import torch._dynamo  # once, for all the processes
    gc.freeze()  # or each would look through PyTorch for garbage, and so copy its pages
    pids = {}
    for name in sys.argv[1:]:
        if not (pid := os.fork()):
            in_order(*name.split()) if " " in name else globals()[name]()
            sys.exit()
        assert os.waitpid(pid, 0)[1] == (9 if name.endswith("killed") else 0), name
        pids[name] = pid
    print(json.dumps(pids))
"""

ORDERS = [
    "DDGG " * 5,
    "Ddgg " * 5,
    "DDDDDG " * 4,
    "GDD " * 4,
    "DGD " * 4,
    "D " * 5 + "DG " * 5,
    "D " * 20 + "DG " * 4,
    "D " * 4 + "DDG " * 4,
    "D D Dg " * 4,
    "DG DG DGH " * 4,
    ".DDGG .DG .DG .DGG " * 3,
]

LOOPS = {
    **{order: (len(order.split()), "optimizer") for order in ORDERS},
    "each_twice_on_a_batch": (4, "optimizer"),
    "critic_fetches": (5, "optimizer"),
    "both_fetch": (5, "optimizer"),
    "every_third_iteration": (12, "optimizer"),
    "critic_in_an_inner_loop": (4, "optimizer"),
    "each_written_twice": (4, "optimizer"),
    "in_backward_hooks": (4, "optimizer"),
    "closures": (3, "optimizer"),
    "two_optimizers": (10, "optimizer"),
    "two_optimizers_and_os_exit": (10, "optimizer"),
    "two_optimizers_killed": (10, "optimizer"),
    "three_with_accumulation": (4, "optimizer"),
    "gan": (9, "optimizer"),
    "critic_thrice": (4, "optimizer"),
    "generator_first": (4, "optimizer"),
    "critic_before_and_after": (4, "optimizer"),
    "inner_epochs": (12, "optimizer"),
    "inner_epochs_of_one_optimizer": (12, "optimizer"),
    "long_inner_loop": (280, "optimizer"),
    "one_phase_after_another": (6, "optimizer"),
    "new_optimizer_each_time": (5, "optimizer"),
    "evaluation": (6, "loader"),
    "evaluation_of_pairs_cut_short": (4, "loader"),
    "validation": (6, "optimizer"),
    "validation_with_gradients": (6, "optimizer"),
    "validation_cut_short": (6, "optimizer"),
    "whole_loader_in_each_step": (3, "optimizer"),
    "compiled_optimizer": (5, "optimizer"),
    "two_compiled_optimizers": (5, "optimizer"),
    "compiled_iteration": (5, "optimizer"),
    "compiled_without_graph_breaks": (5, "optimizer"),
    "compiled_until_it_falls_back": (5, "optimizer"),
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    return profile(folder, [*python_script(folder, PROGRAM), *LOOPS])


def steps_around(run, loop, mark):
    """The steps of that loop, and the number of the one around each such mark, or None."""
    pid, session = json.loads(run.stdout)[loop], run.session
    steps, marks = session.steps.query(f"pid == {pid}"), session.ranges.query(f"pid == {pid} and name == @mark")
    spans = [(step.step, range(step.start_ns, step.start_ns + step.duration_ns)) for step in steps.itertuples()]
    return steps, [next((step for step, span in spans if at in span), None) for at in marks["start_ns"].tolist()]


@pytest.mark.parametrize("loop", LOOPS)
def test_each_iteration_is_one_step(run, loop):
    (count, source), (steps, around) = LOOPS[loop], steps_around(run, loop, "iteration")
    assert steps[["step", "source"]].values.tolist() == [[step, source] for step in range(count)]
    assert around == [*range(count)]


@pytest.mark.parametrize("loop", [loop for loop in LOOPS if loop.startswith("validation")])
def test_validation_is_in_no_step(run, loop):
    assert set(steps_around(run, loop, "no step")[1]) == {None}


def test_accumulation_stores_no_steps_of_its_loader(run):
    stored = pq.read_table(run.session.path / "steps").to_pandas()
    assert set(stored["source"][stored["pid"] == json.loads(run.stdout)["three_with_accumulation"]]) == {"optimizer"}


@pytest.mark.parametrize("order", ORDERS)
def test_a_step_holds_all_the_turns_of_its_iteration(run, order):
    expected = [step for step, turns in enumerate(order.split()) for _ in turns.strip(".")]
    assert steps_around(run, order, "turn")[1] == expected


def test_a_step_lasts_until_its_last_optimizer(run):
    assert steps_around(run, "gan", "generator")[1] == [2, 5, 8]
    assert steps_around(run, "critic_before_and_after", "turn")[1] == sorted([*range(4)] * 3)
