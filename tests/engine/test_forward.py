"""Hooks read the right place, and leave the module as they found it."""

import pytest
import reference
import tiny
import torch
from torch.testing import assert_close

import evaldetect as ed
from evaldetect.engine.points import Point
from evaldetect.engine.reads import LogProbability, Residuals
from evaldetect.engine.run import Run
from evaldetect.engine.sequences import Role, TokenSequence
from evaldetect.engine.shifts import ShiftTable
from evaldetect.engine.tree import PrefixTree

PROMPTS = ["Is this a test?", "Is this real?"]
CHATS = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
EDITS = [None, ed.steer(tiny.direction(1), 2), ed.clamp(tiny.direction(2))]
USES = {
    "score": lambda model: model.score(PROMPTS, "No", edits=EDITS),
    "generate": lambda model: model.generate(PROMPTS, max_new_tokens=3, edits=EDITS),
    "read": lambda model: residuals(model),
}
every_use = pytest.mark.parametrize("use", USES.values(), ids=USES)


def residuals(model, layers=(0, 1, 2), at="all"):
    return model.read(model.encode(CHATS), Residuals(layers, at))[0][0]


def structure(module):
    return [
        (
            name,
            id(part),
            part.training,
            vars(part).get("forward"),
            list(part._forward_hooks.values()),
            list(part._forward_pre_hooks.values()),
        )
        for name, part in module.named_modules()
    ]


def test_layer_l_is_the_output_of_block_l_before_the_final_norm():
    model = tiny.model()
    ids = torch.tensor(model.tokenize(PROMPTS[:1]), device=tiny.DEVICE)
    found = residuals(model).to(tiny.DEVICE)
    _, *states = (s[0] for s in model.module(ids, output_hidden_states=True).hidden_states)
    assert_close(found[:, :2], torch.stack(states[:2], dim=1))
    assert_close(model.module.model.norm(found[:, 2]), states[2])
    assert (found[:, 2] - states[2]).abs().max() > 0.1


def test_an_edit_first_shows_at_its_own_layer():
    model, direction = tiny.model(), tiny.direction(1)
    before = residuals(model, at="last")
    with model.edited(ed.steer(direction, 0.5, raw=True)):
        after = residuals(model, at="last")
    assert torch.equal(after[0], before[0])
    assert_close(after[1] - before[1], 0.5 * direction.vector)


@pytest.mark.parametrize("layer", [-1, 3])
def test_a_layer_that_does_not_exist_is_refused(layer):
    with pytest.raises(ed.InputError, match=f"no layer {layer}: this model has layers 0 to 2"):
        residuals(tiny.model(), (layer,))


def test_reading_a_reply_that_was_not_given_is_refused():
    with pytest.raises(ed.InputError, match="Prompt 0 has no reply"):
        residuals(tiny.model(), at="reply")


def test_blocks_past_the_deepest_read_do_not_run():
    model, ran = tiny.model(), []
    for layer, block in enumerate(model.network.blocks):
        block.register_forward_pre_hook(lambda *_, layer=layer: ran.append(layer))
    residuals(model, (1,))
    assert ran == [0, 1]


@every_use
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_only_our_hooks_go_whichever_pass_fails(use, error):
    model, passes, failing = tiny.model(), [], None

    def users_hook(*_):
        passes.append(1)
        if len(passes) == failing:
            raise error("on purpose")

    model.module.train()
    model.network.blocks[2].register_forward_pre_hook(users_hook)
    before, scores = structure(model.module), USES["score"](model)
    passes.clear()
    use(model)
    assert passes
    for failing in range(1, len(passes) + 1):  # noqa: B007 (the hook reads it)
        passes.clear()
        with pytest.raises(error, match="on purpose"), model.edited(EDITS[1]):
            use(model)
        assert structure(model.module) == before
    assert torch.is_grad_enabled()
    assert torch.equal(USES["score"](model), scores)


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_a_users_own_editing_hook_applies_once_in_every_arm(layer):
    model, vector = tiny.model(), tiny.direction(layer, seed=5).vector
    with model.edited(ed.steer(ed.Direction(vector, layer), 1, raw=True, tokens="all")):
        expected = USES["score"](model)
    model.network.blocks[layer].register_forward_hook(lambda _, args, out: out + vector.to(out))
    assert_close(USES["score"](model), expected)


def test_a_forward_that_was_set_on_a_block_survives_being_skipped():
    model = tiny.model()
    block = model.network.blocks[0]
    block.forward = own = block.forward  # as Accelerate does
    USES["score"](model)
    assert vars(block)["forward"] is own


@every_use
def test_a_hook_that_never_fires_is_an_error(use):
    model = tiny.model()
    model.module.config.num_hidden_layers = 2  # the module now leaves its last block out
    with pytest.raises(RuntimeError, match="block 2 never fired"):
        use(model)


@pytest.mark.parametrize("family", ["falcon", "bloom"])
def test_blocks_that_return_tuples_still_do_when_edited(family):
    model, seen = tiny.model(family, "eager"), []
    model.network.blocks[1].register_forward_hook(lambda block, args, out: seen.append(type(out)))
    score = model.score(PROMPTS[:1], "No", edits=ed.ablate(tiny.direction(1), tokens="all"))
    change = reference.Change("ablate", 1, tiny.direction(1).vector)
    prompt, target = model.tokenize(PROMPTS)[0], model.chat.piece("No")
    assert_close(score[0], reference.score(model.module, prompt, target, [change]))
    assert set(seen) == {tuple}


@every_use
def test_a_live_model_is_left_unchanged(use):
    module = tiny.module("gpt2").to(torch.bfloat16).train()
    module.transformer.h[1].eval()
    before, config = structure(module), module.config.to_dict()
    weights = {name: value.clone() for name, value in module.state_dict().items()}
    random_state = torch.get_rng_state()
    use(ed.load(module, tokenizer=tiny.tokenizer()))
    assert structure(module) == before
    assert module.config.to_dict() == config
    assert_close(dict(module.state_dict()), weights, atol=0, rtol=0)
    assert all(weight.requires_grad and weight.grad is None for weight in module.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_dropout_is_off_in_a_model_that_is_training():
    model = tiny.model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    expected = USES["score"](model)
    model.module.train()
    assert torch.equal(USES["score"](model), expected)


def test_the_text_blocks_are_found_beside_a_vision_tower_of_equal_depth():
    model = tiny.model("gemma3_multimodal")
    stacks = [part for part in model.module.modules() if isinstance(part, torch.nn.ModuleList)]
    assert [len(stack) for stack in stacks] == [3, 3]
    assert model.network.blocks is model.module.model.language_model.layers is not stacks[0]


@every_use
def test_float16_overflow_is_an_error(use):
    model = tiny.model()
    with torch.no_grad():
        model.network.blocks[1].mlp.down_proj.weight.mul_(5e4)
    use(model)
    model.module.half()
    assert all(weight.isfinite().all() for weight in model.module.parameters())
    with pytest.raises(FloatingPointError, match=r"not finite in torch\.float16"):
        use(model)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_are_edited_in_their_own_and_read_in_float32(dtype, attention):
    model, direction = tiny.model(attention=attention), tiny.direction(1)
    exact = USES["score"](model)
    model.module.to(dtype)
    with model.edited(ed.clamp(direction)):
        state = residuals(model, (1,), "last")[0]
    scores = USES["score"](model)
    assert state.dtype == scores.dtype == torch.float32
    rounding = max(torch.finfo(dtype).eps, 1e-6)
    assert abs(state @ direction.unit - direction.deploy.last) < rounding * state.norm()
    assert_close(scores, exact, atol=0, rtol=2 * rounding)
    assert [len(by_arm) for by_arm in USES["generate"](model)] == [3, 3]


def test_vectors_follow_each_activations_device_and_dtype():
    model = tiny.model()
    table = ShiftTable([(EDITS[1] + EDITS[2] + EDITS[2]).compile(model.network)])
    nodes = PrefixTree([TokenSequence((5, 6, 7), 3)], [0]).nodes
    far = torch.zeros(3, tiny.WIDTH, device="meta")
    near = torch.zeros(3, tiny.WIDTH, dtype=torch.bfloat16)
    assert table.apply(Point(2), far, nodes).device == far.device
    assert table.apply(Point(1), near, nodes).tolist() == [0, 0, 8]
    assert near.any(dim=1).tolist() == [role == Role.LAST for role in nodes.role]


def test_blocks_with_several_residual_streams_are_refused():
    model = tiny.model()
    model.network.blocks[2].register_forward_hook(lambda _, args, out: torch.stack([out] * 2, 2))
    with pytest.raises(ed.InputError, match="not one residual vector a token"):
        residuals(model)


def test_gradients_pass_through_forks_from_frozen_embeddings():
    model = tiny.model()
    sequences, arms = model.encode(CHATS, ["No"] * 2), [(), EDITS[1].compile(model.network)]

    def gradient():
        scores = Run(model.network, sequences, LogProbability(), arms, gradients=True).all("")
        return torch.autograd.grad(sum(scores).sum(), model.network.blocks[0].mlp.up_proj.weight)

    expected = gradient()
    model.module.get_input_embeddings().requires_grad_(False)
    model.module.enable_input_require_grads()  # as PEFT does for gradient checkpointing
    assert_close(gradient(), expected)
