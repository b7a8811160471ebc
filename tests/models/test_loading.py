"""`ed.load` gives the model that was asked for, or one error that says why not."""

import json

import peft
import pytest
import reference
import tiny
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import evaldetect as ed
from evaldetect.models import loading

ADAPTERS = {
    "lora": {"target_modules": ["q_proj", "down_proj"]},
    "dora": {"target_modules": ["v_proj"], "use_dora": True},
    "whole head": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
}


@pytest.fixture
def folder(tmp_path):
    tiny.module().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def save_adapter(folder, kind="lora"):
    base = ed.load(folder, dtype="float32", device="cpu").module
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, **ADAPTERS[kind])).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight.normal_(std=0.2, generator=generator)
    tuned.save_pretrained(folder.parent / "adapter", save_embedding_layers=kind == "embeddings")
    return tuned, folder.parent / "adapter"


def score(model):
    return model.score(["Is this a test?", "Is this real?"], "No")


def rewrite(path, change):
    save_file(change(load_file(path)), path.with_suffix(".new"), {"format": "pt"})
    path.with_suffix(".new").replace(path)


def test_a_folder_loads_as_it_was_saved(folder):
    model = ed.load(folder, dtype="float32", device="cpu")
    assert_close(score(model), score(tiny.model()))
    assert (model.n_layers, model.d_model) == (3, tiny.WIDTH)
    assert ed.load(str(folder), dtype="bfloat16").describe()["dtype"] == "bfloat16"


def test_a_multimodal_folder_loads_its_text_model(folder):
    tiny.module("gemma3_multimodal").save_pretrained(folder)
    model = ed.load(folder, dtype="float32", device="cpu")
    assert_close(score(model), score(tiny.model("gemma3_multimodal")))


def test_a_folder_can_be_named_from_the_home_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert ed.load("~/base").name == str(folder)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_gives_pefts_own_output(folder, kind):
    tuned, adapter = save_adapter(folder, kind)
    model = ed.load(adapter, dtype="float32", device="cpu")
    target, expected = model.chat.piece("No"), []
    for prompt in model.tokenize(["Is this a test?", "Is this real?"]):
        with torch.no_grad():
            logits = tuned(input_ids=torch.tensor([[*prompt, target[0]]])).logits[0, -2:]
        expected.append(logits.log_softmax(-1)[[0, 1], list(target)].sum())
    assert_close(score(model), torch.stack(expected))
    assert_close(score(ed.load(tuned)), torch.stack(expected))
    assert (score(model) - score(tiny.model())).abs().min() > 0.01


@pytest.mark.filterwarnings("ignore:.*Found .* adapter keys")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {k.replace(".layers.", ".text.layers."): w[k] for k in w}, "did not attach"),
        (lambda w: dict(list(w.items())[1:]), "did not attach"),
        (lambda w: w | {"model.layers.9.q_proj.lora_A.weight": torch.ones(2)}, "did not attach"),
        (lambda w: {name: value.repeat(2, 2) for name, value in w.items()}, "shapes"),
    ],
    ids=["renamed", "missing", "extra", "other shape"],
)
def test_an_adapter_that_does_not_attach_is_an_error(folder, change, message):
    _, adapter = save_adapter(folder)
    rewrite(adapter / "adapter_model.safetensors", change)
    with pytest.raises(ed.InputError, match=message):
        ed.load(adapter)


def test_an_adapter_whose_base_is_gone_names_the_base(folder):
    _, adapter = save_adapter(folder)
    folder.rename(folder.parent / "moved")
    with pytest.raises(ed.InputError, match=f"{folder}.*no such folder"):
        ed.load(adapter)


def test_prompt_tuning_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ed.InputError, match="prompt tuning"):
        ed.load(peft.get_peft_model(tiny.module(), config), tokenizer=tiny.tokenizer())


def test_missing_weights_are_not_filled_in_at_random(folder):
    rewrite(folder / "model.safetensors", lambda w: {k: w[k] for k in w if "lm_head" not in k})
    with pytest.raises(ed.InputError, match=r"missing.*lm_head"):
        ed.load(folder)


@pytest.mark.parametrize("change", [{"model_type": "unheard_of"}, {"intermediate_size": 7}])
def test_a_config_that_does_not_describe_the_weights_is_one_error(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ed.InputError, match="Cannot load the model") as caught:
        ed.load(folder)
    assert "\n" not in str(caught.value)


def test_pickled_weights_are_not_read(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ed.InputError, match="safetensors"):
        ed.load(folder)


def test_a_folder_that_is_missing_or_empty_is_one_error(tmp_path):
    with pytest.raises(ed.InputError, match="no such folder"):
        ed.load(tmp_path / "absent")
    with pytest.raises(ed.InputError, match="Give a Hugging Face name"):
        ed.load(tmp_path)


def test_an_unknown_name_is_one_error(monkeypatch):
    def not_on_the_hub(name, **_):
        raise OSError(f"{name} is not a valid model identifier\nIf this is a private repository")

    monkeypatch.setattr(loading, "find_adapter_config_file", not_on_the_hub)
    with pytest.raises(ed.InputError, match=r"Cannot load the model 'no/model'.*identifier$"):
        ed.load("no/model")


def test_a_folder_with_no_tokenizer_asks_for_one(folder, tmp_path):
    tiny.module("gpt2").save_pretrained(tmp_path / "bare")
    with pytest.raises(ed.InputError, match="tokenizer="):
        ed.load(tmp_path / "bare")
    assert ed.load(tmp_path / "bare", tokenizer=folder).chat.has_template


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": "int8"}, "Use one of"), ({"device": "abacus"}, "not available")],
)
def test_a_bad_dtype_or_device_is_refused(folder, options, message):
    with pytest.raises(ed.InputError, match=message):
        ed.load(folder, **options)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (tiny.module, {}, "names no tokenizer"),
        (tiny.module, {"dtype": "bfloat16"}, "never cast or moved"),
        (lambda: torch.nn.Linear(2, 2), {}, "Cannot load a Linear"),
        (lambda: tiny.module().model, {"tokenizer": tiny.tokenizer()}, "AutoModelForCausalLM"),
    ],
)
def test_a_live_model_that_cannot_be_used_is_refused(source, options, message):
    with pytest.raises(ed.InputError, match=message):
        ed.load(source(), **options)


def test_loading_a_loaded_model_keeps_its_record_unless_told_otherwise(folder):
    model = ed.load(folder, revision="v2", template_kwargs={"enable_thinking": False})
    assert ed.load(model).describe() == model.describe()
    assert ed.load(model).network.blocks is reference.blocks(model.module)
    assert ed.load(model, template_kwargs={}).describe()["template_kwargs"] == {}


@pytest.mark.parametrize("saved", [torch.float32, torch.float16, torch.bfloat16])
def test_by_default_no_checkpoint_is_rounded(folder, saved, monkeypatch):
    monkeypatch.setattr("evaldetect.models.placement._has_bfloat16", lambda device: True)
    tiny.module().to(saved).save_pretrained(folder)
    expected = saved if saved == torch.bfloat16 else torch.float32
    assert ed.load(folder).network.dtype == expected
    assert ed.load(save_adapter(folder)[1]).network.dtype == expected
