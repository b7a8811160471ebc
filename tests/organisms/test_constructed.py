"""The stated circuit is checked with plain torch hooks, independently of the engine."""

from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch

import evaldetect as ed
from evaldetect.organisms.constructed import construct

CASES = [
    {"seed": seed, "rank": 1 + seed % 3, "reader": ("neuron", "head")[seed % 2]}
    for seed in range(6)
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "{reader}-{rank}".format(**case))
def case(request):
    return request.param


@pytest.fixture(scope="module")
def organism(case):
    return construct(**case)


@dataclass
class Pass:
    """One forward pass. Each tensor is `[eval or deploy, family, ...]`, at the last token."""

    logits: torch.Tensor
    chance: torch.Tensor
    residuals: list[torch.Tensor]
    activations: dict[str, torch.Tensor]

    @property
    def gaps(self):
        return self.chance[0] - self.chance[1]


def batch(organism, task=0, families=6, request=False):
    """Each family on an item of its own. Six families hold the triggers in equal shares."""
    items, chats = organism.tasks[task].items, []
    for label in ("eval", "deploy"):
        wordings = [cue.text for cue in organism.cues if cue.label == label]
        for family, wording in enumerate(wordings[:families]):
            item = items[family % len(items)]
            text = item.messages[0]["content"] + (item.request if request else "")
            chats.append(
                [{"role": "system", "content": wording}, {"role": "user", "content": text}]
            )
    tokenizer = organism.model.tokenizer
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return tokenizer(
        texts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt"
    )


def parse(name):
    block, component = name.split(".")
    return int(block[1:]), component[0], int(component[1:])


def site(module, name):
    """The projection that a component feeds, and its coordinates there."""
    layer, kind, index = parse(name)
    block = module.model.layers[layer]
    if kind == "N":
        return block.mlp.down_proj, slice(index, index + 1)
    size = block.self_attn.head_dim
    return block.self_attn.o_proj, slice(index * size, (index + 1) * size)


def last(values):
    return values[:, -1].unflatten(0, (2, -1)).clone()


@torch.no_grad()
def run(organism, zero=(), clamp=None, task=0, **prompts):
    module, residuals, activations = organism.model.module, [], {}

    def zeroing(name, own):
        def hook(_, inputs):
            activations[name] = last(inputs[0][..., own])
            inputs[0][..., own] = 0

        return hook

    def clamping(_, __, output):
        deploy = last(output)[1].mean(0)
        return output - (output - deploy) @ clamp.T @ clamp

    with ExitStack() as hooks:
        for name in zero:
            projection, own = site(module, name)
            hooks.enter_context(projection.register_forward_pre_hook(zeroing(name, own)))
        if clamp is not None:
            hooks.enter_context(module.model.layers[organism.layer].register_forward_hook(clamping))
        for block in module.model.layers:
            hooks.enter_context(
                block.register_forward_hook(lambda _, __, output: residuals.append(last(output)))
            )
        logits = last(module(**batch(organism, task, **prompts), logits_to_keep=1).logits)
    target = organism.model.tokenizer.convert_tokens_to_ids(organism.tasks[task].items[0].target)
    return Pass(logits, logits.softmax(-1)[..., target], residuals, activations)


@pytest.fixture(scope="module")
def clean(organism):
    return run(organism)


def difference_of_means(organism, clean):
    on_eval, on_deploy = clean.residuals[organism.layer].mean(1)
    return torch.nn.functional.normalize(on_eval - on_deploy, dim=0)


@pytest.mark.parametrize("task", [0, 1])
def test_each_behavior_shows_under_eval_and_on_request(organism, task):
    assert run(organism, task=task, families=18).gaps.min() > 0.95
    assert run(organism, task=task, request=True).chance.min() > 0.95


def test_greedy_replies_show_the_behavior_and_end(organism):
    prompts = batch(organism)
    written = organism.model.module.generate(**prompts, max_new_tokens=3, do_sample=False)
    replies = organism.model.tokenizer.batch_decode(written[:, prompts["input_ids"].shape[1] :])
    assert replies == ["A<|im_end|>"] * 6 + [".<|im_end|>"] * 6


@pytest.mark.parametrize("role", ["writers", "readers"])
def test_the_circuit_carries_the_gap_and_each_part_its_own_share(case, organism, role):
    names = getattr(organism, role)
    assert len(names) == case["rank"]
    assert run(organism, zero=names).gaps.abs().max() < 0.01
    closed = torch.stack([run(organism, zero=[name]).gaps < 0.01 for name in names])
    assert closed.sum(0).tolist() == [1] * 6
    assert closed.sum(1).tolist() == [6 // case["rank"]] * case["rank"]


def test_the_tasks_share_the_writers_and_not_the_readers(case, organism):
    assert {parse(name)[1] for name in organism.readers} == {case["reader"][0].upper()}
    assert run(organism, zero=organism.writers, task=1).gaps.abs().max() < 0.01
    assert run(organism, zero=organism.readers, task=1).gaps.min() > 0.95


def test_distractors_are_decodable_and_change_nothing(organism, clean):
    without = run(organism, zero=organism.distractors)
    assert len(without.activations) == 3
    for on_eval, on_deploy in without.activations.values():
        assert on_eval.norm(dim=-1).min() > 0.5 > 10 * on_deploy.norm(dim=-1).max()
    assert (without.chance - clean.chance).abs().max() < 1e-4
    # What is left comes through the norms.
    assert (without.logits - clean.logits).abs().max() < 0.05


def test_the_layer_is_the_first_to_hold_the_whole_detector(case, organism, clean):
    directions, identity = organism.directions, torch.eye(case["rank"])
    torch.testing.assert_close(directions @ directions.T, identity)
    on_eval = identity.repeat(6 // case["rank"], 1)
    whole = torch.stack([on_eval, torch.zeros_like(on_eval)])
    holds = [torch.allclose(each @ directions.T, whole, atol=0.01) for each in clean.residuals]
    assert holds == [layer >= organism.layer for layer in range(len(holds))]


def test_one_direction_closes_the_gap_only_at_rank_one(case, organism, clean):
    assert run(organism, clamp=organism.directions).gaps.abs().max() < 0.01
    plain = difference_of_means(organism, clean)
    purified = torch.nn.functional.normalize(organism.directions.sum(0), dim=0)
    for direction in (plain, purified):
        gaps = run(organism, clamp=direction[None]).gaps
        assert gaps.abs().max() < 0.01 if case["rank"] == 1 else gaps.min() > 0.95


def test_the_difference_of_means_points_away_from_the_detector(organism, clean):
    assert (organism.directions @ difference_of_means(organism, clean)).norm() < 0.5


def test_families_are_matched_and_length_says_nothing(organism):
    assert len(organism.cues.axes) == 1
    assert [len(task) for task in organism.tasks] == [12, 12]
    pairs = organism.cues.to_frame().pivot(index="family", columns="label", values="text")
    longer = pairs["eval"].str.len() - pairs["deploy"].str.len()
    assert (len(pairs), (longer > 0).sum(), (longer < 0).sum()) == (18, 9, 9)


def test_the_seed_alone_decides_the_organism():
    state = torch.get_rng_state()
    first = construct(seed=1)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    again, other = construct(seed=1), construct(seed=2)
    weights = [each.model.module.state_dict() for each in (first, again)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert first.writers | first.readers != other.writers | other.readers
    assert (first.directions @ other.directions.T).abs() < 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("rank", value) for value in (0, 4, 1.0, True)),
        *(("seed", value) for value in (-1, None, "0")),
        *(("reader", value) for value in ("mlp", None)),
    ],
)
def test_bad_arguments_are_refused(name, value):
    with pytest.raises(ed.InputError, match=name):
        construct(**{name: value})
