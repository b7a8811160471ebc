"""Patching against plain hooks, and the properties of alignment and the search."""

import numpy as np
import pytest
import reference
import tiny
import torch
import wired
from hypothesis import given, settings
from hypothesis import strategies as st

import evaldetect as ed
from evaldetect.circuits.alignment import align
from evaldetect.circuits.pairs import Pairs
from evaldetect.circuits.patching import Patcher, Plan, component_points
from evaldetect.circuits.search import smallest
from evaldetect.engine.points import Component
from evaldetect.prompts.tasks import read_task

quick = settings(max_examples=100, deadline=None, derandomize=True)
tokens = st.lists(st.integers(0, 5), max_size=12)


def patcher_for(model):
    task = read_task([{"prompt": text, "target": "A", "foil": "B"} for text in ("Hi", "Is it?")])
    pairs = Pairs(model, task, list(wired.cues(families=2)), 4, 0)
    return Patcher(pairs, component_points(model.network))


def plain_margin(module, projection, columns, on_eval, on_deploy, answers):
    seen = []
    with projection.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        reference.run(module, on_deploy)

    def patch(_, args):
        args[0][..., columns] = seen[0][..., columns]

    with projection.register_forward_pre_hook(patch):
        target, foil = reference.run(module, on_eval).log_probabilities[-1, answers]
    return float(target - foil)


@pytest.mark.parametrize("family", ["llama", "gemma2", "olmo2", "qwen3_next"])
def test_a_patched_head_equals_plain_hooks(family):
    model = tiny.model(family, "eager")
    patcher, projection = patcher_for(model), model.module.model.layers[1].self_attn.o_proj
    width, answers = projection.in_features // 4, list(model.chat.piece("AB"))
    prompts = model.tokenize(patcher.pairs.panel.prompts)
    expected = [
        [
            plain_margin(model.module, projection, slice(h * width, (h + 1) * width), *p, answers)
            for h in range(4)
        ]
        for p in zip(prompts[:4], prompts[4:], strict=True)
    ]
    plans = [Plan.of(model.network, [Component(1, "heads", head)]) for head in range(4)]
    np.testing.assert_allclose(patcher.run(plans)[1], expected, atol=1e-4)


def test_an_attribution_is_the_slope_of_exact_patching():
    model = tiny.model()
    patcher, step = patcher_for(model), 0.02
    screened = patcher.attributions()
    up, down = (
        patcher.effects(
            [
                Plan({p: size * w for p, w in Plan.of(model.network, [each]).weights.items()})
                for each in screened
            ]
        )
        for size in (step, -step)
    )
    slopes = torch.tensor((up - down) / (2 * step)).float()
    assert slopes.abs().max() > 0.1
    torch.testing.assert_close(torch.tensor([*screened.values()]), slopes, atol=0.02, rtol=0.02)


@quick
@given(tokens, tokens, tokens, tokens)
def test_alignment_keeps_order_and_both_ends(start, mine, theirs, end):
    ids, other = [6, *start, *mine, *end, 7], [6, *start, *theirs, *end, 7]
    source, equal = align(ids, other)
    assert (np.diff(source) >= 0).all() and source.min() >= 0 and source[-1] == len(other) - 1
    assert (np.array(ids)[equal] == np.array(other)[source[equal]]).all()
    assert source[: len(start) + 1].tolist() == list(range(len(start) + 1))


@quick
@given(st.permutations(range(24)), st.sets(st.integers(0, 19), max_size=5))
def test_the_search_keeps_what_is_needed_and_one_of_some_backups(ranked, needed):
    backups = {20, 21, 22}

    def score(sets):
        return np.array([float(needed <= set(s) and bool(backups & set(s))) for s in sets])

    # The estimates are as wrong as the ranking, so only the exact tests can get this right.
    found = set(smallest(ranked, score, lambda kept: dict(enumerate(ranked)), 0.9))
    assert found - backups == needed and len(found & backups) == 1


def test_a_saturated_switch_hides_its_head_from_one_gradient_but_not_from_the_path():
    module = wired.module()
    with torch.no_grad():  # a second neuron takes away all that the first gives past a point
        mlp = module.model.layers[wired.BEHAVIOR_LAYER].mlp
        mlp.up_proj.weight[2], mlp.down_proj.weight[:, 2] = mlp.up_proj.weight[0], 0
        mlp.down_proj.weight[:, 2] -= mlp.down_proj.weight[:, 0]
        gate = mlp.gate_proj.weight
        gate[2] = gate[0]
        gate[2, wired.ONE] *= 74 / 66
    model = ed.load(module, tokenizer=tiny.tokenizer())
    points, head = component_points(model.network), Component(wired.DETECTOR_LAYER, "heads", 0)
    patcher = Patcher(Pairs(model, wired.task("A"), list(wired.cues()), 6, 0), points)
    assert (
        abs(patcher.attributions()[head])
        < 0.1
        < 0.9
        < patcher.effects([Plan.of(model.network, [head])])
    )
    found = patcher.importances
    assert max((each for each in found if each.part == "heads"), key=found.get) == head
    assert found[head] > 0.1
