"""Transformers' `generate`, on a tiny model with random weights."""

import pytest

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
