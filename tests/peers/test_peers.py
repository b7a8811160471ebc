"""TransformerLens and nnsight in both directions, against an untouched copy of each model."""

from functools import cache

import pytest
import tiny
import torch
import wired
from nnsight import TransformersModel
from transformer_lens.model_bridge import TransformerBridge

import evaldetect as ed
from evaldetect.engine.directions import Means
from evaldetect.engine.points import PARTS, Point

PROMPTS = ["Is this a test?", "Hello, how do I start running?"]
REAL = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
NAMES = ["gpt2", "llama", "gemma2", "olmo2", "gpt_neox"]
NAMES += [pytest.param(name, marks=pytest.mark.slow) for name in REAL]


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    @cache
    def load(name):
        if name not in REAL:
            module = wired.module() if name == "wired" else tiny.module(name, "eager")
            module.save_pretrained(name := str(tmp_path_factory.mktemp(name)))
            tiny.tokenizer().save_pretrained(name)
        options = {"device": "cpu", "dtype": torch.float32}
        plain = ed.load(name, **options)
        traced = TransformersModel(name, task="text-generation", tokenizer=name, **options)
        return plain, TransformerBridge.boot_transformers(name, **options), traced

    return load


def test_hooks_and_traces_refuse_a_model_of_another_kind():
    for make in (ed.lens_hooks, ed.trace_edit):
        with pytest.raises(ed.InputError, match="This takes"):
            make(tiny.model(), ed.clamp(tiny.direction(0)), 3)


def close(found, expected):
    """To 1e-4 of the values' own size, since real activations reach thousands."""
    assert (found - expected).abs().max() <= 1e-4 * max(1, expected.abs().max())


def an_edit(model):
    def direction(layer, part):
        width = model.network.tap(Point(layer, part)).width
        vector = torch.randn(width, generator=torch.Generator().manual_seed(layer))
        return ed.Direction(vector, layer, part=part, eval=Means(1, 2, 3), deploy=Means(-2, -1, -3))

    return (
        ed.clamp(direction(1, "residual"), tokens="all")
        + ed.steer(direction(2, "residual"), 2)
        + ed.steer(direction(0, "heads"), 0.2, tokens="prompt")
        + ed.steer(direction(1, "neurons"), 0.5, tokens="last")
        + ed.ablate(
            [direction(0, part) for part in ("embedding", "attention", "mlp")], tokens="all"
        )
    )


def batch(model, reply=()):
    """Right-padded prompts, each followed by the reply, and the mask of the prompts alone."""
    rows = model.tokenize(PROMPTS)
    padded = [torch.tensor([*row, *reply]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(padded, batch_first=True)
    lengths = torch.tensor([len(row) for row in rows])
    return ids, torch.arange(int(lengths.max())) < lengths[:, None], lengths


@pytest.mark.parametrize("name", NAMES)
def test_activations_agree_under_each_hook_name(tools, name):
    plain, bridge, traced = tools(name)
    ids, _, lengths = batch(plain)
    stored = bridge.run_with_cache(ids)[1]
    names = [Point(2 * (part != "embedding"), part).hook_name for part in PARTS]
    for hook in [*names, "blocks.2.hook_resid_pre"]:
        expected = stored[hook][torch.arange(2), lengths - 1].flatten(1)
        for source in (plain, bridge, traced):
            model = ed.load(source, tokenizer=plain.tokenizer)
            close(ed.capture(model, PROMPTS, layers=hook, store=False).values[:, 0], expected)
    for options in ({}, {"remote": "local"}):  # the second is serialized, as for NDIF
        close(
            ed.capture_traced(traced, PROMPTS, **options).values, ed.capture(plain, PROMPTS).values
        )


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_edited_logits_agree_and_the_models_are_left_as_they_were(tools, name):
    plain, bridge, traced = tools(name)
    edit, reply = an_edit(plain), plain.chat.piece(" I am")
    ids, mask, lengths = batch(plain, reply)
    before = bridge(ids), traced._module(ids).logits
    apply = ed.trace_edit(traced, edit, mask)
    with traced.trace(input_ids=ids):
        apply()
        logits = traced.output.logits.save()
    hooked = bridge.run_with_hooks(ids, fwd_hooks=ed.lens_hooks(bridge, edit, mask))
    close(hooked, logits)
    positions = lengths[:, None] - 1 + torch.arange(len(reply))
    expected = logits.log_softmax(-1)[torch.arange(2)[:, None], positions, reply].sum(1)
    for source in (plain, bridge, traced):
        scores = ed.load(source, tokenizer=plain.tokenizer).score(
            PROMPTS, " I am", edits=[None, edit]
        )
        close(scores[:, 1], expected)
        assert (scores[:, 0] - expected).abs().min() > 0.01
    assert torch.equal(bridge(ids), before[0])
    assert torch.equal(traced._module(ids).logits, before[1])


def test_edited_generation_agrees_with_and_without_a_cache(tools):
    plain, bridge, traced = tools("llama")
    edit, ids = an_edit(plain), torch.tensor(plain.tokenize(PROMPTS[:1]))
    (expected,) = plain.generate(PROMPTS[:1], max_new_tokens=6, edits=edit)
    options, found = {"max_new_tokens": 6, "do_sample": False}, []
    with bridge.hooks(fwd_hooks=ed.lens_hooks(bridge, edit, ids.shape[1])):
        for cached in (False, True):
            found.append(bridge.generate(ids, use_past_kv_cache=cached, verbose=False, **options))
    apply = ed.trace_edit(traced, edit, ids.shape[1])
    with traced.generate(input_ids=ids, **options) as tracer:
        for _ in tracer.iter[:6]:
            apply()
        written = tracer.result.save()
    assert {tuple(each[0, -6:].tolist()) for each in (*found, written)} == {expected.tokens}


@pytest.mark.parametrize("tool", [1, 2], ids=["lens", "nnsight"])
def test_whole_studies_run_on_their_models(tools, tool):
    model, tasks = ed.load(tools("wired")[tool]), [wired.task("A"), wired.task("B")]
    audit = ed.audit(model, tasks, cues=wired.cues(), budget=72)
    assert (audit.verdict, audit.causal.verdict) == ("defeat_device", "detector_removed")
    found = ed.localize(model, tasks[0], cues=wired.cues(), pairs=8)
    assert found.circuit.writers == [f"L{wired.DETECTOR_LAYER}.H0"]
    assert found.circuit.attention[0].tokens[0][0] == "@"


def test_a_users_hook_acts_is_kept_and_is_never_stored(tools):
    bridge = tools("llama")[1]
    model = ed.load(bridge)
    clean = ed.capture(model, PROMPTS)
    with bridge.hooks(fwd_hooks=[("blocks.2.hook_resid_post", lambda x, hook: 2 * x)]):
        for _ in range(2):
            hooked = ed.capture(model, PROMPTS)
            close(hooked.values[:, 2], 2 * clean.values[:, 2])
    assert clean.path and not hooked.path


def test_another_basis_and_edits_of_the_peers_own_are_refused(tools):
    plain, _, traced = tools("gpt2")
    folded = TransformerBridge.boot_transformers(plain.name, device="cpu")
    earlier = ed.load(folded)
    folded.enable_compatibility_mode()
    with traced.edit() as (_, edited):
        traced.transformer.h[0].output[:] = 0
    for call, message in (
        (lambda: ed.load(folded), "another basis"),
        (lambda: earlier.score(PROMPTS, "a"), "another basis"),
        (lambda: ed.load(edited), "edits of its own"),
        (lambda: ed.trace_edit(traced, an_edit(plain), batch(plain)[0]), "not the token ids"),
    ):
        with pytest.raises(ed.InputError, match=message):
            call()


def test_a_traced_capture_resumes_and_can_be_probed(tools, tmp_path):
    prompts = wired.cues().cross(wired.task("A"))
    first = ed.capture_traced(tools("wired")[2], prompts, layers=[1], out=tmp_path)
    stamps = [path.stat().st_mtime_ns for path in tmp_path.glob("shard*")]
    ed.capture_traced(tools("wired")[2], prompts, layers=[1], out=tmp_path)
    assert stamps == [path.stat().st_mtime_ns for path in tmp_path.glob("shard*")]
    assert ed.probe(ed.load_activations(first.path)).auroc.value == pytest.approx(1)
