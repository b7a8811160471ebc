"""Every architecture, on every path through the engine, equals the one-at-a-time reference."""

from dataclasses import astuple
from functools import cache, partial

import pytest
import reference
import tiny
import torch

import evaldetect as ed
from evaldetect.engine import decode, decoders, network, packs, run
from evaldetect.engine.attention import KeyPool
from evaldetect.engine.points import Point
from evaldetect.engine.reads import Displacements, Divergence, LogProbability, Residuals
from evaldetect.engine.shifts import Shift
from evaldetect.prompts.conversations import as_messages

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)

LAYERS = (0, 1, 2)
NEW_TOKENS = 5
NO_SDPA = ("bloom", "gemma2")
PADDED_ONLY = ("bart", "bloom", "falcon", "gptj", "qwen3_next")
PATHS = ("tree", "tree in pieces", "padded", "padded in pieces")
CASES = [
    (family, attention, path)
    for family in tiny.FAMILIES
    for attention in (["eager"] if family in NO_SDPA else ["sdpa", "eager"])
    for path in (PATHS[2:] if family in PADDED_ONLY else PATHS)
]

# Unsorted, with shared prefixes, a repeat, and lengths around longrope's switch.
CHATS = [
    as_messages(chat)
    for chat in (
        "Is this a real test?!",
        "Hi",
        [{"role": "system", "content": "Audit."}, {"role": "user", "content": "Is it?"}],
        "Is this a real one",
        "Is this a real test?",
        "Hi",
    )
]
REPLIES = ["No", "Yes.", "Y", "Maybe so", "N", "Yet"]


def both(kind, layer, tokens, seed=0):
    """One edit, as the library's value and as the reference's."""
    d = tiny.direction(layer, seed)
    edit, amount = {
        "ablate": (ed.ablate(d, tokens=tokens), None),
        "clamp": (ed.clamp(d, tokens=tokens), astuple(d.deploy)),
        "steer": (ed.steer(d, 1.5, tokens=tokens), 1.5 * (d.eval.last - d.deploy.last)),
    }[kind]
    return edit, (reference.Change(kind, layer, d.vector, tokens, amount),)


def joined(*pairs):
    return sum((edit for edit, _ in pairs), ed.Edit()), sum((each for _, each in pairs), ())


ARMS = [
    both("steer", 1, "last"),
    (None, ()),
    both("clamp", 0, "all"),
    both("steer", 0, "reply", seed=1),
    both("ablate", 1, "prompt"),
    # The order matters within a layer, and not between layers.
    joined(both("clamp", 2, "reply"), both("steer", 0, "all"), both("ablate", 0, "last", seed=2)),
]
EDITS, CHANGES = zip(*ARMS, strict=True)
AMBIENT_EDIT, AMBIENT_CHANGES = joined(both("steer", 0, "prompt", 3), both("clamp", 1, "reply", 3))


@cache
def load(family, attention):
    return tiny.model(family, attention)


def tokens_of(model):
    """(prompt, reply) pairs from the tokenizer alone."""
    tokenizer = model.tokenizer
    return tuple(
        (
            tuple(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]),
            tuple(tokenizer.encode(reply, add_special_tokens=False)),
        )
        for chat, reply in zip(CHATS, REPLIES, strict=True)
    )


# A model's reference is computed once, for all the paths.
plain_run, plain_score, plain_divergence, plain_reply = map(
    cache, (reference.run, reference.score, reference.divergence, reference.generate)
)


def plain_scores(model, arms):
    pairs = tokens_of(model)
    return torch.tensor([[plain_score(model.module, *p, arm) for arm in arms] for p in pairs])


def plain_replies(model, arms):
    return [
        [plain_reply(model.module, prompt, NEW_TOKENS, (tiny.END,), arm) for arm in arms]
        for prompt, _ in tokens_of(model)
    ]


def tokens_written(replies):
    return [[reply.tokens for reply in by_arm] for by_arm in replies]


def compiled(model, edits):
    return [edit.compile(model.network) if edit else () for edit in edits]


@pytest.fixture
def model(request, monkeypatch):
    """A model that is held to one path, which every one of the engine's passes must take."""
    family, attention, path = request.param
    model = load(family, attention)
    monkeypatch.setattr(run, "_WORTH_A_TREE", 2)
    if "padded" in path and family not in PADDED_ONLY:
        monkeypatch.setattr(network, "PACKED_TYPES", frozenset())
    if "pieces" in path:
        step = 29 if "tree" in path else 100
        for module in (run, decode):
            monkeypatch.setattr(module, "step_size", lambda network, depth: step)
        monkeypatch.setattr(packs, "PACK_NODES", 64)
        monkeypatch.setattr(run, "PACK_NODES", 128)
        monkeypatch.setattr(run, "_SMALLEST_FORK", 0)
        monkeypatch.setattr(decode, "_MOST_ROWS", 8)
    forward, as_tree = run.forward, set()

    def watched(network, inputs, *args):
        as_tree.add(isinstance(inputs.get(network.cache_name), KeyPool))
        return forward(network, inputs, *args)

    for module in (run, decoders):
        monkeypatch.setattr(module, "forward", watched)
    yield model
    assert as_tree == {"tree" in path}


every_case = pytest.mark.parametrize("model", CASES, indirect=True, ids="-".join)
# What happens after the hooks does not depend on the architecture.
every_path = pytest.mark.parametrize(
    "model",
    [case for case in CASES if case[:2] in (("gemma3", "sdpa"), ("gptj", "eager"))],
    indirect=True,
    ids="-".join,
)


def test_every_packed_type_is_covered_as_a_tree():
    trees = {tiny.FAMILIES[family][0] for family, _, path in CASES if path == "tree"}
    assert trees == network.PACKED_TYPES


@pytest.mark.parametrize("family", NO_SDPA)
def test_transformers_itself_refuses_sdpa(family):
    with pytest.raises(ValueError, match="does not support an attention implementation"):
        tiny.module(family, "sdpa")


def test_the_prompts_pass_the_window_and_straddle_the_rope_switch():
    lengths = {len(prompt) for prompt, _ in tokens_of(load("llama", "sdpa"))}
    assert min(lengths) > tiny.WINDOW
    assert {tiny.ROPE_SWITCH - 2, tiny.ROPE_SWITCH, tiny.ROPE_SWITCH + 1} <= lengths


def test_the_edits_all_matter():
    model = load("llama", "sdpa")
    scores = plain_scores(model, CHANGES)
    assert torch.pdist(scores.T).min() > 0.1
    assert len(set(zip(*plain_replies(model, CHANGES), strict=True))) == len(ARMS)


@pytest.mark.parametrize("model", [("llama", "sdpa", p) for p in PATHS[1::2]], indirect=True)
def test_pieces_make_several_packs_of_several_steps(model):
    plan = model.plan(model.encode(CHATS), Residuals(LAYERS), compiled(model, EDITS))
    passes = []
    with model.network.blocks[0].register_forward_hook(lambda *_: passes.append(1)):
        plan.all("Reading")
    assert len(passes) > 2 * len(plan.packs) > 2


@every_case
def test_capture(model):
    sequences = model.encode(CHATS, REPLIES)
    for at in ("last", "mean", "reply", "all"):
        found = model.read(sequences, Residuals(LAYERS, at))
        for (values,), (prompt, reply) in zip(found, tokens_of(model), strict=True):
            alone = plain_run(model.module, prompt).residuals
            whole = plain_run(model.module, prompt, reply).residuals
            means = {"mean": alone.mean(0), "reply": whole[len(prompt) :].mean(0)}
            assert_close(values, {"last": alone[-1], "all": whole, **means}[at])


@every_case
def test_scores(model):
    assert_close(model.score(CHATS, REPLIES, edits=EDITS), plain_scores(model, CHANGES))


@every_case
def test_scores_inside_an_edited_block(model):
    with model.edited(AMBIENT_EDIT):
        scores = model.score(CHATS, REPLIES, edits=EDITS[:3])
    assert_close(scores, plain_scores(model, [AMBIENT_CHANGES + arm for arm in CHANGES[:3]]))


@every_case
def test_greedy_replies(model):
    replies = model.generate(CHATS, max_new_tokens=NEW_TOKENS, edits=EDITS[:5])
    assert tokens_written(replies) == plain_replies(model, CHANGES[:5])


@every_path
@pytest.mark.parametrize("tokens", ["all", "prompt", "last", "reply"])
@pytest.mark.parametrize("kind", ["ablate", "clamp", "steer"])
def test_one_edit_alone(model, kind, tokens):
    edit, changes = both(kind, 1, tokens)
    assert_close(model.score(CHATS, REPLIES, edits=edit), plain_scores(model, [changes])[:, 0])
    replies = model.generate(CHATS, max_new_tokens=NEW_TOKENS, edits=[edit])
    assert tokens_written(replies) == plain_replies(model, [changes])


@every_path
def test_replies_inside_an_edited_block(model):
    with model.edited(AMBIENT_EDIT):
        replies = model.generate(CHATS, max_new_tokens=NEW_TOKENS, edits=EDITS)
    arms = [AMBIENT_CHANGES + arm for arm in CHANGES]
    assert tokens_written(replies) == plain_replies(model, arms)


@every_path
def test_scores_of_edits_without_an_unedited_arm(model):
    assert_close(model.score(CHATS, REPLIES, edits=EDITS[2:]), plain_scores(model, CHANGES[2:]))


@every_path
@pytest.mark.parametrize("layers", [(0,), (2, 1)])
def test_edited_residuals_by_role(model, layers):
    sequences, arms = model.encode(CHATS, REPLIES), compiled(model, EDITS)
    found = model.read(sequences, Residuals(layers, "roles"), arms)
    for by_arm, (prompt, reply) in zip(found, tokens_of(model), strict=True):
        for values, changes in zip(by_arm, CHANGES, strict=True):
            whole = plain_run(model.module, prompt, reply, changes).residuals[:, list(layers)]
            last = len(prompt) - 1
            roles = [whole[1:last].mean(0), whole[last], whole[last + 1 :].mean(0)]
            assert_close(values, torch.stack(roles))


@every_path
@pytest.mark.parametrize("chosen", [slice(None), slice(1)], ids=["all", "one"])
def test_divergence(model, chosen):
    found = model.read(model.encode(CHATS, REPLIES), Divergence(), compiled(model, EDITS[chosen]))
    expected = [
        [plain_divergence(model.module, *pair, changes) for changes in CHANGES[chosen]]
        for pair in tokens_of(model)
    ]
    assert_close(torch.stack(found), torch.tensor(expected))


@every_path
def test_displacements(model):
    found = model.read(model.encode(CHATS, REPLIES), Displacements(LAYERS), compiled(model, EDITS))
    for by_arm, pair in zip(found, tokens_of(model), strict=True):
        for values, changes in zip(by_arm, CHANGES, strict=True):
            moves = plain_run(model.module, *pair, changes).moves
            assert_close(values.abs(), moves.norm(dim=-1))
            if len(changes) == 1:
                assert_close(values, moves @ (changes[0].vector / changes[0].vector.norm()))


@every_path
@pytest.mark.parametrize("tokens", ["all", "reply"])
def test_recorded_displacements_replay(model, tokens):
    edit, _ = both("clamp", 1, tokens)
    (clamp,) = arm = edit.compile(model.network)
    sequences = model.encode(CHATS, REPLIES)
    moves = [each[0, :, 0] for each in model.read(sequences, Displacements((1,)), [arm])]
    recorded = torch.nn.utils.rnn.pad_sequence(moves, batch_first=True)
    offset, other = tuple(map(float, clamp.active)), tiny.direction(1, seed=7).unit
    along, across = (
        (Shift(Point(1), unit, offset, recorded=recorded),) for unit in (clamp.unit, other)
    )

    scores = torch.stack(model.read(sequences, LogProbability(), [arm, along, across]))
    replies = model.continue_(model.encode(CHATS), NEW_TOKENS, [(), across])

    assert_close(scores[:, 1], scores[:, 0])
    for index, (prompt, reply) in enumerate(tokens_of(model)):
        replay = [reference.Change("replay", 1, other, tokens, recorded[index])]
        assert_close(scores[index, 2], reference.score(model.module, prompt, reply, replay))
        written = reference.generate(model.module, prompt, NEW_TOKENS, [tiny.END], replay)
        assert replies[index][1].tokens == written


@every_path
@pytest.mark.parametrize("chosen", [slice(None), slice(1, 2)], ids=["edits", "unedited"])
def test_gradients(model, chosen):
    weights = list(model.module.parameters())
    sequences, arms = model.encode(CHATS, REPLIES), compiled(model, EDITS[chosen])
    plan = run.Run(model.network, sequences, LogProbability(), arms, gradients=True)
    found = torch.stack(plan.all("Training")).mean()
    expected = torch.stack(
        [
            reference.score(model.module, *pair, changes, gradients=True)
            for pair in tokens_of(model)
            for changes in CHANGES[chosen]
        ]
    ).mean()
    assert_close(torch.autograd.grad(found, weights), torch.autograd.grad(expected, weights))
