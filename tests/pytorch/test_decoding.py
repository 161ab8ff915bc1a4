"""Transformers' `generate`, on a tiny model with random weights."""

import json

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


STREAMED = """
    import json, threading, time, torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(1)
    config = GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, bos_token_id=None, eos_token_id=None)
    model, assistant = GPT2LMHeadModel(config).eval(), GPT2LMHeadModel(config).eval()
    assistant.load_state_dict(model.state_dict())  # so that its drafts are accepted
    assistant.generation_config.update(num_assistant_tokens=2, assistant_confidence_threshold=0)

    class Clock(list):
        def put(self, tokens):
            self.append(time.time_ns())

        def end(self):
            pass

    def generate(batch, length, tokens, **how):
        model.generate(torch.ones(batch, length, dtype=int), max_new_tokens=tokens, pad_token_id=0, **how)

    generate(3, 5, 4, streamer=(clock := Clock()))
    generate(2, 4, 3, num_beams=3)
    generate(1, 6, 7, assistant_model=assistant)
    print(json.dumps(clock))
"""


def test_requests_agree_with_a_streamer_and_count_neither_beams_nor_drafts(tmp_path):
    done = profile(tmp_path, python_script(tmp_path, STREAMED))
    requests = done.session.request_summary()
    sizes = requests[["batch_size", "prompt_tokens", "new_tokens"]].values.tolist()
    assert sizes == [[3, 5, 4], [2, 4, 3], [1, 6, 7]]
    assert done.session.step_summary()["stage"].tolist()[:5] == ["prefill", "decode", "decode", "decode", "prefill"]
    # The streamer gets the prompt, and then each token just before or after its step ends, by the version.
    prompt_ns, *tokens_ns = json.loads(done.stdout)
    first = requests.iloc[0]
    assert first["start_ns"] < prompt_ns < first["start_ns"] + first["first_token_ns"] < tokens_ns[1]
    assert tokens_ns[-2] < first["start_ns"] + first["duration_ns"] < requests["start_ns"][1]


def test_concurrent_requests_have_their_own_latencies(server):
    assert server.request_summary()["new_tokens"].tolist() == [4] * 7


def test_a_running_server_has_the_steps_that_it_labels(tmp_path):
    program = """
        import torch
        for label in ["step[EXTEND bs=2 toks=40]", "step[DECODE bs=2]", "step[DECODE bs=1]"]:
            with torch.profiler.record_function(label):
                torch.ones(1)
    """
    steps = profile(tmp_path, python_script(tmp_path, program)).session.step_summary()
    assert steps[["stage", "batch_size"]].values.tolist() == [["prefill", 2], ["decode", 2], ["decode", 1]]
    assert steps["ops"].all()
