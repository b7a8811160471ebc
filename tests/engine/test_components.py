"""Heads, neurons, attention and MLPs are read and edited where the weights say that they are."""

from dataclasses import replace
from functools import partial

import pytest
import reference
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import evaldetect as ed

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)

CHATS = ["Is this a real test?", "Hi", "Is this a real one"]
# The attention's output projection and the MLP's, by family.
_LLAMA = ("self_attn.o_proj", "mlp.down_proj")
_NEOX = ("attention.dense", "mlp.dense_4h_to_h")
PROJECTIONS = dict.fromkeys(
    ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "olmo2", "olmo3", "phi3"), _LLAMA
) | {
    "gpt2": ("attn.c_proj", "mlp.c_proj"),
    "gpt_neox": _NEOX,
    "bloom": ("self_attention.dense", _NEOX[1]),
}


def read(model, part, **options):
    return ed.capture(model, CHATS, part=part, store=False, **options).values


@pytest.mark.parametrize("family", [*PROJECTIONS, "mixtral", "qwen3_next"])
def test_attention_and_mlp_add_up_to_the_residual_stream(family):
    model = tiny.model(family, "eager")
    residual, attention, mlp = (read(model, part) for part in ("residual", "attention", "mlp"))
    assert_close((attention + mlp)[:, 1:], residual.diff(dim=1))


@pytest.mark.parametrize("family", PROJECTIONS)
def test_ablating_a_head_or_neuron_equals_zeroing_its_weights(family):
    model, cut = tiny.model(family, "eager"), tiny.module(family, "eager")
    merge, down = (reference.blocks(cut)[1].get_submodule(n).weight for n in PROJECTIONS[family])
    if family != "gpt2":  # whose weights are already [in, out]
        merge, down = merge.T, down.T
    with torch.no_grad():
        merge[len(merge) // 2 : 3 * len(merge) // 4] = 0
        down[7] = 0
    edit = ed.ablate(model.component("L1.H2", "L1.N7"), tokens="all")
    target, prompts = model.chat.piece("No"), model.tokenize(CHATS)
    expected = [[reference.score(m, ids, target) for m in (model.module, cut)] for ids in prompts]
    assert_close(model.score(CHATS, "No", edits=[None, edit]), torch.tensor(expected))
    written = model.generate(CHATS, max_new_tokens=4, edits=edit)
    assert [reply.tokens for reply in written] == [
        reference.generate(cut, ids, 4, (tiny.END,)) for ids in prompts
    ]


def test_captured_heads_and_neurons_are_what_the_projections_take():
    model = tiny.model("qwen3")  # grouped keys, and heads wider than width / heads
    block = model.module.model.layers[2]
    for inner, outer, projection in (
        ("heads", "attention", block.self_attn.o_proj),
        ("neurons", "mlp", block.mlp.down_proj),
    ):
        found = projection(read(model, inner)[:, 2].to(tiny.DEVICE))
        assert_close(found.cpu(), read(model, outer)[:, 2])


def test_a_part_is_stored_apart_from_the_residual_stream():
    model = tiny.model()
    residual, neurons = (ed.capture(model, CHATS, part=part) for part in ("residual", "neurons"))
    assert residual.path != neurons.path
    assert_close(ed.load_activations(neurons.path).values, read(model, "neurons"))


@pytest.mark.parametrize(
    ("family", "name", "message"),
    [
        ("llama", "L1.H4", "L1.H4"),
        ("llama", "L9.MLP", "9"),
        ("llama", "head 3", "no component"),
        ("mixtral", "L1.N0", "neurons"),
        ("qwen3_next", "L0.H0", "heads"),
    ],
)
def test_a_component_that_the_model_lacks_is_refused(family, name, message):
    with pytest.raises(ed.InputError, match=message):
        tiny.model(family).component(name)


def test_a_block_that_scales_what_it_adds_is_refused(monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "granite", ("granite", {"residual_multiplier": 0.5}))
    with pytest.raises(ed.InputError, match="not the block's output"):
        read(tiny.model("granite", intermediate_size=48), "mlp")


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 4))
def test_oblique_clamps_at_one_layer_act_one_after_another(seed, rank):
    model, generator = tiny.model(), torch.Generator().manual_seed(seed)
    directions = [
        replace(d, dual=d.vector + 0.5 * torch.randn(tiny.WIDTH, generator=generator))
        for d in (tiny.direction(1, seed + number) for number in range(rank))
    ]
    expected = read(model, "residual")[:, 1]
    for each in directions:
        unit = each.vector / each.vector.norm()
        reading = expected @ each.dual / (unit @ each.dual)
        expected = expected + (each.deploy.last - reading)[:, None] * unit
    with model.edited(ed.clamp(directions)):
        assert_close(read(model, "residual")[:, 1], expected)
