"""Transformers' `generate`, on a tiny model with random weights."""

import pytest

import optap
from support import profile, python_script

pytestmark = pytest.mark.slow

PROGRAM = """
    import os, torch
    from transformers import GPT2Config, GPT2LMHeadModel, MaxLengthCriteria, StoppingCriteriaList

    torch.set_num_threads(1)
    config = GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, bos_token_id=None, eos_token_id=None)
    model, prompt = GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])

    def generate(tokens, **how):
        model.generate(prompt, max_new_tokens=tokens, pad_token_id=0, **how)

    if not (trainer := os.fork()):
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            generate(3)
            optimizer.step()
        os._exit(0)
    os.waitpid(trainer, 0)
    generate(4)
    generate(3, do_sample=True)
    generate(2, num_beams=2)
    criteria = StoppingCriteriaList([MaxLengthCriteria(3)])
    assert torch.compile(lambda tokens: criteria(tokens, None), backend="eager", fullgraph=True)(prompt)
    print(os.getpid(), trainer)
"""


def test_each_token_is_a_step_unless_the_process_trains(tmp_path):
    done = profile(tmp_path, python_script(tmp_path, PROGRAM))
    decoder, trainer = map(int, done.stdout.split())
    steps, ops = done.session.steps, done.session.ops
    assert steps.loc[steps["pid"] == trainer, ["step", "source"]].values.tolist() == [
        [0, "optimizer"],
        [1, "optimizer"],
    ]
    tokens = steps[steps["pid"] == decoder]
    assert tokens[["step", "source"]].values.tolist() == [[step, "decoding"] for step in range(9)]
    passes = ops.loc[(ops["pid"] == decoder) & (ops["name"] == "aten::scaled_dot_product_attention"), "start_ns"]
    assert (tokens["start_ns"] + tokens["duration_ns"]).searchsorted(passes.sort_values()).tolist() == [*range(9)]


SERVER = """
    import threading, time, torch
    from torch.profiler import record_function
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(1)
    config = GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, bos_token_id=None, eos_token_id=None)
    model, prompt = GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    in_turn = threading.Barrier(2)

    def serve(*processors):
        model.generate(prompt, max_new_tokens=4, pad_token_id=0, logits_processor=list(processors))

    for _ in range(5):
        serve()
        with record_function("waiting"):
            time.sleep(0.3)  # for the next request
    threads = [threading.Thread(target=serve, args=[lambda _, scores: (in_turn.wait(), scores)[1]]) for _ in range(2)]
    [thread.start() for thread in threads]; [thread.join() for thread in threads]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    return profile(folder, python_script(folder, SERVER)).session


def test_the_wait_between_requests_is_in_no_step_and_no_finding(server):
    steps = server.steps.assign(end_ns=lambda steps: steps["start_ns"] + steps["duration_ns"])
    for wait in server.ranges.query("name == 'waiting'").itertuples():
        assert not ((steps["end_ns"] > wait.start_ns) & (steps["start_ns"] < wait.start_ns + wait.duration_ns)).any()
    advice = server.advice()
    assert advice.attrs["examined_ns"] <= steps["duration_ns"].sum()
    assert not advice["evidence"].astype(str).str.contains("waiting").any()


def test_concurrent_requests_have_their_own_steps_and_ops(server):
    steps = server.steps.merge(server.step_summary()[["step", "ops"]])
    assert sorted(steps["step"]) == [*range(28)]
    alone = steps.query("tid == pid")["ops"].tolist()[-4:]
    concurrent = steps.query("tid != pid").groupby("tid")
    assert [own["ops"].tolist() for _, own in concurrent] == [alone, alone]
    for tid, own in concurrent:
        assert own["start_ns"].tolist()[1:] == (own["start_ns"] + own["duration_ns"]).tolist()[:-1]
        assert set(optap.load(server.path, steps=own["step"].iloc[1]).ops["tid"]) == {tid}
