import pytest
import tiny
import torch

import evaldetect as ed

PROMPTS = ["Hello there", "Hello again, friend", "Bye"]


def test_bfloat16_agrees_with_float32_and_the_attention_setting_is_put_back(monkeypatch):
    model = ed.load(tiny.module().bfloat16(), tokenizer=tiny.tokenizer())
    found, expected = (ed.capture(m, PROMPTS, store=False).values for m in (model, tiny.model()))
    assert (found - expected).norm() < 0.05 * expected.norm()
    monkeypatch.setattr(model.network.blocks[1], "forward", lambda *a, **k: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.score(PROMPTS, "a")
    assert model.module.config._attn_implementation == "sdpa"


def test_a_users_hook_on_the_deepest_mlp_sees_every_token_and_still_acts():
    model, tokens = tiny.model(), []

    def double(module, args, output):
        tokens.append(output.shape[1])
        return 2 * output

    model.network.blocks[-1].mlp.register_forward_hook(double)
    (ids,) = model.tokenize(["Hi"])
    expected = model.module(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    found = model.score(["Hi"], "a")
    assert float(found) == pytest.approx(expected[model.chat.piece("a")[0]].item(), abs=1e-4)
    assert tokens == [len(ids)] * 2
