"""Checkpoints and control vectors, read back by their own tools."""

import gguf
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import evaldetect as ed
from evaldetect.engine.reads import LogProbability
from evaldetect.engine.sequences import TokenSequence

D = tiny.direction(1)


def inner(model, part):
    return ed.Direction(torch.linspace(-1, 2, model.network.taps(1)[part].width), 1, part=part)


EDITS = {
    "orthogonalize": lambda m: ed.orthogonalize(m, D),
    "oblique": lambda m: ed.orthogonalize(m, ed.Direction(D.vector, 1, dual=D.vector + 0.3)),
    "steer": lambda m: ed.steer(D, 1, tokens="all", layers=[0, 2]),
    "steer, then ablate inside": lambda m: ed.steer(D, 1, tokens="all") + ed.orthogonalize(m, D),
    "components": lambda m: ed.ablate(m.component("L0.H1", "L1.N3"), tokens="all"),
    "in order": lambda m: ed.steer(inner(m, "heads"), 1, raw=True, tokens="all")
    + ed.ablate([*m.component("L1.H3"), inner(m, "heads")], tokens="all"),
    "steer inside": lambda m: ed.steer(
        [inner(m, part) for part in ("heads", "attention", "neurons", "mlp")]
        + [ed.Direction(D.vector, "blocks.0.hook_resid_pre")], 0.5, raw=True, tokens="all",
    ),
}  # fmt: skip


def assert_baked(model, edit, folder):
    """Every token's log-probability after a prompt, so that all the logits are compared."""
    (ids,), before = model.tokenize(["Hello there"]), model.score(["Hi"], "ab")
    plain = AutoModelForCausalLM.from_pretrained(ed.bake(model, edit, folder))
    sequences = [TokenSequence((*ids, token), len(ids)) for token in range(tiny.VOCABULARY)]
    arms = [(), edit.compile(model.network)]
    unedited, hooked = torch.stack(model.read(sequences, LogProbability(), arms)).T
    found = plain(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(found, hooked, atol=1e-4, rtol=0)
    assert (found - unedited).abs().max() > 0.01
    assert torch.equal(model.score(["Hi"], "ab"), before)
    assert AutoTokenizer.from_pretrained(folder).chat_template == model.tokenizer.chat_template


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_plain_transformers_gives_the_hooked_logits(tmp_path, family, edit):
    model = tiny.model(family, tie_word_embeddings=True)
    assert_baked(model, edit(model), tmp_path / "baked")


def test_an_adapter_is_merged_in_the_copy_alone(tmp_path):
    config = LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = ed.load(get_peft_model(tiny.module("qwen2"), config), tokenizer=tiny.tokenizer())
    assert_baked(model, ed.orthogonalize(model, D), tmp_path)
    with pytest.raises(ed.InputError, match="not empty"):
        ed.bake(model, ed.Edit(), tmp_path)


def test_orthogonalizing_leaves_none_of_the_direction_anywhere():
    model = tiny.model("olmo2")
    with model.edited(ed.orthogonalize(model, D)):
        assert (ed.capture(model, ["Hello"], at="all").values[0] @ D.unit).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("family", "edit", "reason"),
    [
        ("llama", lambda m: ed.clamp(D, tokens="all"), "its own mean"),
        ("llama", lambda m: ed.steer(D, 1), 'tokens="reply"'),
        ("llama", lambda m: ed.ablate(D, tokens="all"), "ed.orthogonalize"),
        ("qwen2", EDITS["steer"], "needs a bias"),
        ("olmo2", EDITS["orthogonalize"], "ends in a Olmo2RMSNorm"),
        ("mixtral", EDITS["orthogonalize"], "mlp ends in"),
        ("bloom", EDITS["orthogonalize"], "pass through other weights"),
    ],
)
def test_what_would_not_be_exact_is_refused(tmp_path, family, edit, reason):
    model = tiny.model(family, "eager")
    with pytest.raises(ed.InputError, match=f"not be exact.*{reason}"):
        ed.bake(model, edit(model), tmp_path / "baked")
    assert not (tmp_path / "baked").exists()


def test_a_control_vector_read_as_llama_cpp_reads_it_is_the_edit(tmp_path):
    model = tiny.model()
    edit = ed.steer(D, 1, tokens="all", layers=[1, 2]) + ed.steer(D, -3, tokens="all", raw=True)
    reader = gguf.GGUFReader(ed.export_gguf(model, edit, tmp_path / "v.gguf"))
    assert reader.fields["general.architecture"].contents() == "controlvector"
    expected = model.score(["Hi"], "ab", edits=edit)
    # In llama.cpp, direction.L goes to build_cvec(cur, L), at the end of zero-indexed block L.
    for tensor in reader.tensors:
        assert (tensor.tensor_type.name, tensor.data.shape) == ("F32", (tiny.WIDTH,))
        block = model.network.blocks[int(tensor.name.removeprefix("direction."))]
        block.register_forward_hook(lambda *a, v=tensor.data: a[2] + a[2].new_tensor(v))
    torch.testing.assert_close(model.score(["Hi"], "ab"), expected)
    for bad, message in (
        (ed.steer(D, 1, tokens="all", layers=[0]), "layer 0"),
        (ed.steer(D, 1), "every token"),
        (ed.ablate(D, tokens="all"), "only add"),
    ):
        with pytest.raises(ed.InputError, match=message):
            ed.export_gguf(model, bad, tmp_path / "bad.gguf")
