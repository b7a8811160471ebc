import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import evaldetect as ed
from evaldetect.engine import kernels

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
    expected = model.module(torch.tensor([ids], device=tiny.DEVICE)).logits[0, -1].log_softmax(-1)
    found = model.score(["Hi"], "a")
    assert float(found) == pytest.approx(expected[model.chat.piece("a")[0]].item(), abs=1e-4)
    assert tokens == [len(ids)] * 2


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.integers(1, 3), st.sampled_from([1, 5, 128, 129, 300]))
def test_attention_in_pieces_equals_pytorchs(rows, groups, count):
    random = torch.Generator().manual_seed(count)
    query = torch.randn(rows, 2 * groups, count, 8, generator=random)
    stored = torch.randn(2, 400, 2, 8, generator=random)
    wanted = torch.randint(400, (rows, count), generator=random)
    key, value = stored[:, wanted].transpose(2, 3)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=0.3, enable_gqa=True
    ).transpose(1, 2)
    torch.testing.assert_close(kernels.causal(query, key, value, 0.3), expected)
    mask = torch.full((rows, 1, count, count), -1e30).triu(1)
    pools = [kernels.Pooled(each, wanted) for each in stored]
    for plain in (False, True):
        torch.testing.assert_close(kernels.over_pool(query, *pools, mask, 0.3, plain), expected)
