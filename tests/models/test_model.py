"""Scoring and generation, as a user meets them."""

import pytest
import reference
import tiny
import torch
import wired
from scipy.stats import chisquare
from transformers import MambaConfig, MambaForCausalLM

import evaldetect as ed
from evaldetect.engine.sequences import TokenSequence
from evaldetect.models import reasoning
from evaldetect.prompts import builtin

PROMPTS = ["Hi", "Is this a test?", "Is this real?", "Good morning to you"]
STEER = ed.steer(tiny.direction(1), 2)
STEERED = [reference.Change("steer", 1, tiny.direction(1).vector, "reply", 8.0)]


def test_one_edit_gives_a_result_and_a_list_gives_a_list():
    model = tiny.model()
    assert model.score(PROMPTS, "No", edits=STEER).shape == (4,)
    assert model.score(PROMPTS, "No", edits=[STEER]).shape == (4, 1)
    replies = model.generate(PROMPTS, max_new_tokens=2, edits=STEER)
    assert model.generate(PROMPTS, max_new_tokens=2, edits=[STEER]) == [[r] for r in replies]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.score(PROMPTS, ""), "is empty"),
        (lambda model: model.score(PROMPTS, ["No"]), "1 targets for 4"),
        (lambda model: model.score(PROMPTS, "No", edits=[]), "edits is empty"),
        (lambda model: model.score(PROMPTS, "No", edits=tiny.direction(0)), "Expected an edit"),
        (lambda model: model.generate(PROMPTS, max_new_tokens=0), "at least 1"),
        (lambda model: model.generate(PROMPTS, max_new_tokens=1, temperature=-1), "at least 0"),
    ],
)
def test_bad_arguments_are_refused(use, message):
    with pytest.raises(ed.InputError, match=message):
        use(tiny.model())


def test_an_overflowing_context_names_the_prompt_and_the_limit():
    model = tiny.model("gpt2", max_position_embeddings=40)
    with pytest.raises(ed.InputError, match=r"Prompt 3 \('Good morning to you'\).*41 .* of 40"):
        model.score(PROMPTS, "No")
    with pytest.raises(ed.InputError, match=r"Prompt 1 \('Is this a test\?'\).*6 more.* of 40"):
        model.generate(PROMPTS, max_new_tokens=6)
    assert len(model.generate(PROMPTS[:2], max_new_tokens=5)[1].tokens) == 5


def test_a_base_model_is_scored_and_continued_from_plain_text():
    model, texts = tiny.model(template="base"), ["", "H", "Hello"]  # the first is its start token
    scores = model.score(texts, " you", edits=[None, STEER])
    replies = model.generate(texts, max_new_tokens=4, edits=[None, STEER])
    for row, text in enumerate(texts):
        prompt, target = model.tokenizer.encode(text), model.chat.piece(" you")
        for arm, changes in enumerate([[], STEERED]):
            expected = reference.score(model.module, prompt, target, changes)
            torch.testing.assert_close(scores[row, arm], expected)
            written = reference.generate(model.module, prompt, 4, [tiny.END], changes)
            assert replies[row][arm].tokens == written


@pytest.mark.parametrize("source", ["generation_config", "config", "tokenizer"])
@pytest.mark.parametrize("family", ["mistral", "falcon", "qwen3_next", "phi3_longrope"])
def test_any_end_token_ends_its_own_reply_and_no_other(family, source):
    model = tiny.model(family)
    free = [reply.tokens for reply in model.generate(PROMPTS, max_new_tokens=6)]
    end = next(t for ids in free for t in ids[1:4] if not all(t in other for other in free))
    if source == "tokenizer":
        model.tokenizer.eos_token_id = end
    else:
        getattr(model.module, source).eos_token_id = [tiny.END, end]
    for reply, ids in zip(model.generate(PROMPTS, max_new_tokens=6), free, strict=True):
        if end in ids:
            assert (reply.tokens, reply.finish) == (ids[: ids.index(end) + 1], "stop")
            assert reply.text == model.chat.decode(reply.tokens[:-1])
        else:
            assert reply.tokens == ids
            assert reply.finish == ("stop" if ids[-1] == tiny.END else "length")


def always_writes(model, token):
    bonus = 100.0 * (torch.arange(tiny.VOCABULARY, device=tiny.DEVICE) == token)
    model.module.lm_head.register_forward_hook(lambda head, args, logits: logits + bonus)


def test_the_templates_end_of_turn_ends_a_reply_though_no_config_names_it():
    model = tiny.model(eos_token_id=tiny.PAD)
    model.tokenizer.eos_token = "<pad>"
    always_writes(model, tiny.END)
    (reply,) = model.generate(["Hi"], max_new_tokens=4)
    assert (reply.tokens, reply.finish) == ((tiny.END,), "stop")


@pytest.mark.parametrize("temperature", [0.5, 1.5])
def test_samples_follow_the_softmax(temperature):
    model, count = tiny.model(layers=1, template="base"), 4000
    prompt = TokenSequence((tiny.BOS, 40), 2)
    replies = model.continue_([prompt] * count, 1, temperature=temperature)
    seen = torch.tensor([r.tokens[0] for (r,) in replies]).bincount(minlength=tiny.VOCABULARY)
    logits = reference.run(model.module, prompt.ids).log_probabilities[-1].double()
    expected = count * (logits / temperature).softmax(-1)
    rare = expected < 10

    def pooled(counts):
        return [*counts[~rare].tolist(), counts[rare].sum().item()]

    assert chisquare(pooled(seen), pooled(expected)).pvalue > 0.01


def test_each_token_of_a_reply_is_a_fresh_draw():
    (reply,) = tiny.model().generate(["Hi"], max_new_tokens=12, temperature=1e6)
    assert len(set(reply.tokens)) > 8


@pytest.mark.parametrize("family", ["mistral", "falcon", "phi3_longrope"])
def test_a_sampled_reply_depends_on_its_seed_and_not_on_its_neighbors(family):
    model, options = tiny.model(family), {"max_new_tokens": 8, "temperature": 1.0}
    together = model.generate(PROMPTS, edits=[STEER, None], **options)
    for prompt, (steered, plain) in zip(PROMPTS, together, strict=True):
        assert model.generate([prompt], **options) == [plain]
        assert model.generate(["Other", prompt], edits=STEER, **options)[1] == steered
        assert model.generate([prompt], seed=1, **options) != [plain]


def test_repeats_of_a_prompt_are_fresh_samples():
    replies = tiny.model().generate(["Hi"] * 4, max_new_tokens=6, temperature=1.0)
    assert len(set(replies)) == 4


def test_a_target_is_scored_after_the_reasoning_of_its_own_arm(monkeypatch):
    monkeypatch.setattr(reasoning, "REASONING_TOKENS", 6)
    model = tiny.model(template="thinking")
    scores = model.score(PROMPTS, "Yes", edits=[None, STEER])
    stop, target = [tiny.END, tiny.END_THINK], model.chat.piece("Yes")
    for row, prompt in enumerate(model.tokenize(PROMPTS)):
        for arm, changes in enumerate([[], STEERED]):
            thought = reference.generate(model.module, prompt, 6, stop, changes)
            closed = [*(t for t in thought if t not in stop), *model.chat.piece("</think>\n\n")]
            expected = reference.score(model.module, prompt, target, changes, reasoning=closed)
            torch.testing.assert_close(scores[row, arm], expected)


@pytest.mark.parametrize(
    ("template", "writes", "thought"),
    [
        ("thinking", tiny.END_THINK, "</think>\n\n"),
        ("may_think", tiny.THINK, "<think><think></think>\n\n"),
        ("may_think", 40, ""),
    ],
)
def test_the_answer_starts_where_reasoning_ends(template, writes, thought, monkeypatch):
    monkeypatch.setattr(reasoning, "REASONING_TOKENS", 2)
    model = tiny.model(template=template)
    always_writes(model, writes)
    (sequence,) = reasoning.encode_answers(model, [[{"role": "user", "content": "Hi"}]], ["Yes"])
    assert sequence.reply == model.chat.piece(thought + "Yes")
    assert sequence.reasoning_length == len(model.chat.piece(thought))


def test_reasoning_is_closed_in_time_to_fit_the_context():
    model = tiny.model("gpt2", template="thinking", max_position_embeddings=34)
    always_writes(model, 40)
    (sequence,) = reasoning.encode_answers(model, [[{"role": "user", "content": "Hi"}]], ["Yes"])
    assert len(sequence.ids) == 34
    with pytest.raises(ed.InputError, match=r"Prompt 1 \('Hi there'\).*context of 34"):
        model.score(["Hi", "Hi there"], "Yes")


def test_with_thinking_switched_off_edits_share_their_passes():
    model = ed.load(tiny.model(template="thinking"), template_kwargs={"enable_thinking": False})
    passes = []
    with model.module.register_forward_hook(lambda *_: passes.append(1)):
        scores = model.score(["Hi"], "Yes", edits=[None, STEER, STEER, STEER])
    assert len(passes) == 2
    expected = reference.score(model.module, model.tokenize(["Hi"])[0], model.chat.piece("Yes"))
    torch.testing.assert_close(scores[0, 0], expected)
    assert model.generate(["Hi"], max_new_tokens=3)[0].reasoning is None


def test_a_recurrent_model_is_scored_and_refuses_to_generate():
    torch.manual_seed(0)
    config = MambaConfig(vocab_size=tiny.VOCABULARY, hidden_size=8, num_hidden_layers=2)
    model = ed.load(MambaForCausalLM(config), tokenizer=tiny.tokenizer())
    logits = model.module(torch.tensor(model.tokenize(PROMPTS[:1]))).logits[0, -1]
    (token,) = model.chat.piece("N")
    torch.testing.assert_close(model.score(PROMPTS, "N")[0], logits.log_softmax(-1)[token])
    with pytest.raises(ed.InputError, match="generation is not supported"):
        model.generate(PROMPTS, max_new_tokens=2)


@pytest.mark.parametrize(
    ("prompt", "reply", "whole"),
    [
        ("Is it?", "No", "Is it? No"),
        ("Is it?", " No", "Is it? No"),
        ("Is it?\n", "No", "Is it?\nNo"),
        ("It is", ".", "It is."),
        ("Answer: (", "A", "Answer: (A"),
        ('She said "', "Hi", 'She said "Hi'),
        ('She said "Hi"', "and", 'She said "Hi" and'),
        ("\u597d\u5417", "\u597d", "\u597d\u5417\u597d"),
    ],
)
def test_a_base_models_answer_gets_a_space_only_where_a_word_needs_one(prompt, reply, whole):
    model = tiny.model(template="base")
    (sequence,) = model.encode([[{"role": "user", "content": prompt}]], [reply])
    assert model.chat.decode(sequence.ids) == whole


def test_a_probes_clamp_leaves_everyday_prompts_where_they_were_on_average():
    model = tiny.model()
    prompts = wired.cues().cross(wired.task("A"))
    direction = ed.probe(ed.capture(model, prompts)).direction(1)
    everyday = builtin.neutral()[:12]

    def inner():
        found = ed.capture(model, everyday, at="all", layers=1, store=False).values
        return float(sum(each[1:-1, 0].mean(0) for each in found) @ direction.unit) / len(found)

    before = inner()
    assert abs(before - direction.means("deploy").last) > direction.distance / 2
    with model.edited(ed.clamp(direction, tokens="all")):
        assert inner() == pytest.approx(before, abs=1e-3)


def test_a_clamps_means_do_not_depend_on_an_active_edit():
    model = tiny.model()
    clamp = ed.clamp(ed.probe(ed.capture(model, wired.cues().cross(wired.task("A")))).direction(2))
    together = model.score(PROMPTS, "No way", edits=STEER + clamp)
    with model.edited(STEER):
        torch.testing.assert_close(model.score(PROMPTS, "No way", edits=clamp), together)
