"""Replayed decoding steps equal the reference. With no GPU, a replay is the same Python again."""

import pytest
import reference
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

import evaldetect as ed
from evaldetect.engine import graphs, network
from evaldetect.engine.fingerprint import block_sums
from evaldetect.engine.points import Point
from evaldetect.engine.shifts import Shift

PROMPTS = ["Hi", "Is this a test?", "Is this real?", "Bye now"]
STOP, NEW_TOKENS = list(range(0, 256, 9)), 14
FAMILIES = [name for name, (kind, _) in tiny.FAMILIES.items() if kind in network.PACKED_TYPES]
NEVER = {"mixtral", "qwen3_moe", "phi3_longrope"}
D = [tiny.direction(0), tiny.direction(1), tiny.direction(1, seed=1)]
ARMS = [
    (None, []),
    (
        ed.steer(D[0], 2, raw=True, tokens="reply"),
        [reference.Change("steer", 0, D[0].vector, "reply", 2 * D[0].vector.norm())],
    ),
    (
        ed.ablate(D[1]) + ed.ablate(D[2]),
        [reference.Change("ablate", 1, d.vector, "reply") for d in D[1:]],
    ),
]


@pytest.fixture
def recordings(monkeypatch):
    """The rows of each step that is recorded."""
    sizes, recorded = [], graphs.recorded

    def counted(work, device):
        sizes.append(len(work.__self__._nodes))
        return recorded(work, device) if device.type == "cuda" else work

    monkeypatch.setattr(graphs, "available", lambda network: True)
    monkeypatch.setattr(graphs, "recorded", counted)
    monkeypatch.setattr(graphs, "_FREE_ROWS", 4)
    monkeypatch.setattr(graphs, "_MOST_TURNS", 5)
    return sizes


def check(model, ambient=()):
    model.network.module.generation_config.eos_token_id = STOP
    replies = model.generate(PROMPTS, max_new_tokens=NEW_TOKENS, edits=[edit for edit, _ in ARMS])
    module, stop = model.network.module, [*STOP, tiny.END]
    for prompt, by_arm in zip(model.tokenize(PROMPTS), replies, strict=True):
        for reply, (_, changes) in zip(by_arm, ARMS, strict=True):
            changes = [*ambient, *changes]
            assert reply.tokens == reference.generate(module, prompt, NEW_TOKENS, stop, changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_of_mixed_length(family, recordings):
    check(tiny.model(family, "eager" if family == "gemma2" else "sdpa"))
    assert bool(recordings) == (family not in NEVER)


def test_an_adapter_inside_an_edited_block(recordings):
    config = LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        adapted = get_peft_model(tiny.module(), config).to(tiny.DEVICE)
    model = ed.load(adapted, tokenizer=tiny.tokenizer())
    with model.edited(ed.ablate(D[2], tokens="all")):
        check(model, [reference.Change("ablate", 1, D[2].vector)])
    assert recordings[0] > recordings[-1]


@pytest.mark.parametrize("count", [1, 2])
def test_recorded_displacements_follow_the_position(count, recordings):
    model, moves = tiny.model(), 4 * torch.randn(4, 60, generator=torch.Generator().manual_seed(0))
    arm = tuple(Shift(Point(1), d.unit, (0, 0, 1.0, 1.0), recorded=moves) for d in D[:count])
    replies = model.continue_(
        model.encode([[{"role": "user", "content": p}] for p in PROMPTS]), 9, [arm]
    )
    for prompt, (reply,), own in zip(model.tokenize(PROMPTS), replies, moves, strict=True):
        changes = [reference.Change("replay", 1, d.vector, "reply", own) for d in D[:count]]
        assert reply.tokens == reference.generate(model.module, prompt, 9, [tiny.END], changes)
    assert recordings


class Counting(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, hidden):
        self.calls.append(1)
        return torch.nn.functional.silu(hidden)


@pytest.mark.parametrize("how", ["hook", "module"])
def test_a_users_python_runs_at_every_step(how, recordings):
    model, calls = tiny.model(), []
    mlp = model.network.blocks[0].mlp
    if how == "hook":
        mlp.register_forward_hook(lambda *_: calls.append(1))
    else:
        mlp.act_fn = Counting(calls)
    (reply,) = model.generate(["Hi"], max_new_tokens=8)
    assert len(calls) == len(reply.tokens) == 8
    assert not recordings


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from([1, 3, 2**15, 2**15 + 1, 70_001]), st.data())
def test_any_changed_bit_changes_a_weights_digest(size, data):
    weight = (
        torch.randn(size, generator=torch.Generator().manual_seed(0)).bfloat16().to(tiny.DEVICE)
    )
    changed = weight.clone()
    for place in data.draw(st.sets(st.integers(0, 2 * size - 1), min_size=1, max_size=2)):
        changed.view(torch.uint8)[place] ^= data.draw(st.sampled_from([1, 128]))
    assert torch.equal(block_sums(weight), block_sums(weight.clone()))
    assert not torch.equal(block_sums(weight), block_sums(changed))
