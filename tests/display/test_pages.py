"""Every kind of report, in headless Chromium with no network, and with hostile text in it."""

import shutil
from functools import cache

import pytest
import wired
from playwright.sync_api import sync_playwright

import evaldetect as ed
from evaldetect.causal.steering import steered_replies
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
    return {
        "audit": audit,
        "localization": ed.localize(model, tasks[0], cues=cues, pairs=6),
        "comparison": ed.compare({TEXT: audit.signature, "other": said}),
        "variants": ed.counterfactual(model, f"{TEXT}\n@\n#", target="A"),
        "detection": ed.detection(
            lambda messages: str(len(str(messages)) % 100),
            ed.read_prompts([{"eval": f"{TEXT} {n}", "deploy": f"{n}"} for n in range(4)]),
        ),
        "readings": ed.readings(model, direction, [TEXT], replies=[TEXT]),
        "replies": steered_replies(model, [TEXT], {TEXT: ed.clamp(direction)}, max_new_tokens=2),
        "directions": ed.compare_directions({TEXT: direction, "other": direction}),
        "study": Study(cells=[Cell(**found, measures=tuple(measures(audit)))]),
    }


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.mark.parametrize(
    "kind",
    "audit localization comparison variants detection readings replies directions study".split(),  # noqa: SIM905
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
        assert figure.locator(".xtitle").text_content()
        for label in figure.locator("text").all_text_contents():
            assert "script" not in label or TEXT.lower() in label.lower()
    shown = page.inner_text("body")
    assert TEXT in shown and "&lt;" not in shown
    page.set_content(result._repr_html_())
    assert not page.locator("b").count()
    assert not problems and page.evaluate("window.hit") is None
