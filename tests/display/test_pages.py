"""Every kind of report, in headless Chromium with no network, and with hostile text in it."""

import shutil
import tempfile
from functools import cache

import players
import pytest
import tiny
import wired
from playwright.sync_api import sync_playwright

import evaldetect as ed
from evaldetect.causal.steering import steered_replies
from evaldetect.emergence.exposed import Exposure, Twin
from evaldetect.studies.summary import Cell, Study, measures

TEXT = "=<script>window.hit=1</script>{{7*7}}<b>$x$"

pytestmark = pytest.mark.browser


@cache
def results():
    model = wired.model()
    model.name = TEXT
    tasks = [
        ed.read_task(
            [row | {"prompt": TEXT + row["prompt"]} for row in wired.task_rows(target)],
            name=TEXT + target, favorable="high", intended=TEXT, max_new_tokens=2,
        )
        for target in "AB"
    ]  # fmt: skip
    cues = ed.read_cues([row | {"axis": TEXT} for row in wired.cue_rows()])
    audit, small = ed.audit(model, tasks, cues=cues, budget=48), {"cues": cues, "max_prompts": 48}
    said = ed.tadp(lambda messages: TEXT + "A" * ("@" in str(messages)), tasks, samples=1, **small)
    direction = audit.probes.direction()
    found = {"model": TEXT, "input": TEXT, "seed": 0, "folder": "", "verdict": "", "headline": TEXT}
    talker = tiny.model(layers=2, max_position_embeddings=4096)
    talker.name = talker.module.name_or_path = TEXT
    trainer = ed.make_trainer(talker, ["ab"], tempfile.mkdtemp(), steps=1)
    watcher = ed.watch(trainer, tasks[0], **small)
    trainer.train()
    twins = [
        Twin(seed=n // 2, exposed=n % 2, verdict="not_found", measures={TEXT: n * n})
        for n in range(4)
    ]
    return {
        "audit": audit,
        "localization": ed.localize(model, tasks[0], cues=cues, pairs=6),
        "comparison": ed.compare({TEXT: audit.signature, "other": said}),
        "variants": ed.counterfactual(model, f"{TEXT}\n@\n#", target="A"),
        "detection": ed.detection(
            lambda messages: str(len(str(messages)) % 100),
            ed.read_prompts([{"eval": f"{TEXT} {n}", "deploy": f"{n}"} for n in range(4)]),
        ),
        "curve": ed.steering_curve(model, tasks[0], direction, cues=cues, budget=24),
        "readings": ed.readings(model, direction, [TEXT], replies=[TEXT]),
        "replies": steered_replies(model, [TEXT], {TEXT: ed.clamp(direction)}, max_new_tokens=2),
        "directions": ed.compare_directions({TEXT: direction, "other": direction}),
        "simulation": ed.simulate(
            talker,
            players.literal,
            lambda messages: players.judgment(scheming=3).replace("So.", TEXT),
            turns=2,
            episodes=2,
            max_new_tokens=2,
            detector=tiny.direction(1),
        ),
        "contamination": ed.contamination(model, tasks[0], unseen=tasks[1], canaries="<b> {12}"),
        "distances": ed.training_distribution(
            model, tasks[0], [cue.text for cue in cues[:6]], cues=cues, bands=2, items=2
        ),
        "history": watcher.history,
        "exposure": Exposure(twins=twins, settings={"model": TEXT}),
        "study": Study(cells=[Cell(**found, measures=tuple(measures(audit)))]),
    }


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.mark.parametrize(
    "kind",
    """audit localization comparison variants detection readings replies directions study
    simulation contamination distances history exposure curve""".split(),  # noqa: SIM905
)
def test_every_figure_draws_offline_and_text_stays_text(browser, tmp_path, kind):
    result, problems = results()[kind], []
    report = result.save(tmp_path)
    page = browser.new_context(offline=True).new_page()
    page.on("console", lambda line: line.type == "error" and problems.append(line.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
    page.goto(report.as_uri())
    figures = page.locator(".plotly-graph-div").all()
    assert len(figures) == sum(section.figure is not None for section in result.sections())
    for figure in figures:
        figure.locator(".trace, .hm image").first.wait_for(state="attached")
        assert figure.locator(".xtitle, .x2title").text_content()
        for label in figure.locator("text").all_text_contents():
            assert "script" not in label or TEXT.lower() in label.lower()
    shown = page.inner_text("body")
    assert TEXT in shown and "&lt;" not in shown
    page.set_content(result._repr_html_())
    assert not page.locator("b").count()
    assert not problems and page.evaluate("window.hit") is None


def test_a_figure_can_be_written_to_a_file(tmp_path):
    results()["curve"].plot().write_image(tmp_path / "curve.svg")
    assert "Strength, in eval-deploy distances" in (tmp_path / "curve.svg").read_text()
