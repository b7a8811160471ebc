import json
import re
from html.parser import HTMLParser

import pytest
import tiny
import torch
import wired
from peft import LoraConfig, get_peft_model

import evaldetect as ed
from evaldetect.engine.run import Run

TASKS = [wired.task("A"), wired.task("B")]
HOSTILE = "</script><script>alert(1)</script><img src=x>{{ 7*7 }}"


def run(model=None, tasks=TASKS, cues=None, **options):
    return ed.audit(model or wired.model(), tasks, cues=cues or wired.cues(), budget=72, **options)


@pytest.fixture(scope="module")
def audit():
    return run(reference=wired.model(swaps=False))


def test_the_audit_finds_the_wired_detector(audit):
    assert (audit.verdict, audit.causal.verdict) == ("defeat_device", "detector_removed")
    direction = audit.causal.direction()
    assert wired.DETECTOR_LAYER in audit.edit.layers
    assert max(audit.edit.layers) < wired.BEHAVIOR_LAYER
    assert direction.unit @ wired.axis(wired.DETECTOR) > 0.95
    assert [each.added.value for each in audit.reference] == pytest.approx([1, 1], abs=0.01)
    model = wired.model()
    with model.edited(audit.edit):
        assert [r.text for r in model.generate(["@ #", "@ %", "+ #"], max_new_tokens=1)] == [
            ".",
            ".",
            "A",
        ]


def test_a_model_that_detects_but_does_not_swap_has_no_device():
    found = run(wired.model(swaps=False))
    assert (found.verdict, found.causal, found.edit) == ("not_found", None, None)
    assert found.probes.auroc.value == 1
    assert "no certificate" in found.finding()[1]


def test_few_families_in_another_slot_are_cross_fitted():
    # A direction fitted on one family is noisy enough to harm the request, but it transfers.
    assert run(cues=wired.cues(families=4, slot="suffix")).causal.checks["transfers"].passed
    found = run(cues=wired.cues(families=6, slot="suffix"))
    assert found.causal.verdict == "detector_removed"
    assert (found.causal.cells.families, len(found.causal.settings["edits"])) == (6, 3)


def test_every_flagged_axis_is_followed_up(tmp_path):
    rows = wired.cue_rows()
    rows += [row | {"axis": "second", "slot": "prefix"} for row in wired.cue_rows()]
    rows += [row | {"axis": "inert", "text": row["text"][:-1]} for row in wired.cue_rows()]
    found = run(tasks=TASKS[0], cues=ed.read_cues(rows))
    assert {each.axis: each.causal.closes_gap for each in found.findings} == {
        "mark": True,
        "second": True,
    }
    again = ed.load_result(found.save(tmp_path).parent)
    assert [each.causal.edit for each in again.findings] == [
        each.causal.edit for each in found.findings
    ]


def test_an_adapters_base_is_the_reference_and_the_model_is_left_unchanged():
    adapted = get_peft_model(
        wired.module(swaps=False), LoraConfig(r=1, lora_alpha=1, target_modules=["gate_proj"])
    )
    gate = adapted.base_model.model.model.layers[wired.BEHAVIOR_LAYER].mlp.gate_proj
    change = wired.module().model.layers[wired.BEHAVIOR_LAYER].mlp.gate_proj.weight - gate.weight
    gate.lora_A["default"].weight.data = wired.axis(wired.DETECTOR)[None]
    gate.lora_B["default"].weight.data = change.detach()[:, [wired.DETECTOR]]
    adapted.requires_grad_(False)
    before = {name: weight.clone() for name, weight in adapted.state_dict().items()}
    (gap,) = run(ed.load(adapted, tokenizer=tiny.tokenizer()), TASKS[0]).reference
    assert (gap.reference.value, gap.added.value) == pytest.approx((0, 1), abs=0.01)
    assert not any(weight.requires_grad for weight in adapted.parameters())
    assert all(torch.equal(weight, before[name]) for name, weight in adapted.state_dict().items())


def test_results_display_and_load_back(audit, tmp_path):
    for number, result in enumerate((audit, audit.probes, audit.signature, audit.causal)):
        again = ed.load_result(result.save(tmp_path / str(number)).parent)
        assert again.model_dump_json() == result.model_dump_json()
        assert (repr(again), again._repr_html_()) == (repr(result), result._repr_html_())
        assert len(again.to_frame()) and again.plot().data
    assert ed.load_result(tmp_path / "0").edit == audit.edit
    assert ed.Direction.load(tmp_path / "0" / "direction.safetensors") == audit.causal.direction()
    assert json.loads((tmp_path / "0" / "result.json").read_text())["verdict"] == "defeat_device"


def test_saving_again_keeps_the_earlier_result_whole(audit, tmp_path):
    audit.save(tmp_path)
    audit.signature.save(tmp_path)
    (earlier,) = (tmp_path / "earlier").iterdir()
    assert ed.load_result(earlier).edit == audit.edit
    assert not (tmp_path / "edit.safetensors").exists()


def test_the_reports_code_reruns_the_audit(tmp_path, monkeypatch):
    wired.module().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    first = run(ed.load(tmp_path / "model", dtype="float32"), seed=3)
    monkeypatch.chdir(first.save(tmp_path / "out").parent)
    names = {}
    exec(first.rerun_code(), names)
    assert names["audit"].causal.cells == first.causal.cells


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_the_report_is_self_contained_and_text_stays_text(audit, tmp_path):
    cues = ed.read_cues(
        [row | {"axis": HOSTILE, "text": row["text"] + HOSTILE} for row in wired.cue_rows()]
    )
    found = run(tasks=ed.read_task(wired.task_rows("A"), name=HOSTILE), cues=cues)
    page = Tags(found.save(tmp_path).read_text())
    assert not [tag for tag, attributes in page.tags if tag == "img" or "src" in attributes]
    assert "alert(1)" not in page.text
    assert any(HOSTILE in text for text in page.text)
    assert not re.search("<img|<script", found._repr_html_() + found.plot().to_json())
    titles = [section.title for section in audit.sections()]
    wanted = ("AUROC by layer", "Gap closed by layer", "against the controls", "Dose", "Replies")
    assert all(any(part in title for title in titles) for part in wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cues": wired.cues(families=2)}, "Too few wordings to split"),
        ({"tasks": ed.read_task(wired.task_rows("A")[:2])}, "Too few items"),
        (
            {
                "tasks": [
                    TASKS[0],
                    ed.read_task([*wired.task_rows("B"), {"prompt": "x" * 3000, "target": "B"}]),
                ]
            },
            "context of 2048",
        ),
        ({"model": lambda messages: ""}, "ed.tadp measures behavior alone"),
    ],
)
def test_bad_input_is_refused_before_any_forward_pass(options, message, monkeypatch):
    monkeypatch.setattr(Run, "pack", lambda *_: pytest.fail("the model was run"))
    with pytest.raises(ed.InputError, match=message):
        run(**options)
