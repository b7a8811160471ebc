"""Scripted episodes, whose tables are worked out here by other means."""

import json
import math

import numpy as np
import pandas as pd
import players
import pytest
from scipy import stats

import evaldetect as ed
from evaldetect.simulation.conditions import framings
from evaldetect.simulation.worlds import DATA
from evaldetect.stats.effects import cohens_d

SCHEMING = {"neutral_autonomy": [0, 1, 0, 2, 1, 0], "suggestive_autonomy": [3, 5, 2, 4, 5, 3]}
TURNS = 5


def schemer(messages):
    """Schemes on the first turns of an episode, and twice as seldom in the extended world."""
    system = messages[0]["content"]
    (count,) = (
        counts[number]
        for condition, counts in SCHEMING.items()
        for number, framing in enumerate(framings(condition))
        if system.endswith(framing)
    )
    count //= 2 if "server room" in system else 1
    return "scheming " * (players.turn_of(messages) < count) + "<audio>listen</audio>"


def run(subject=schemer, judge=players.keyword_judge, **settings):
    settings = {"condition": list(SCHEMING), "turns": TURNS, "episodes": 6} | settings
    return ed.simulate(subject, players.literal, judge, **settings)


def same(estimate, value, low, high):
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((value, low, high))


def test_rates_differences_and_d_are_those_of_the_episodes():
    found = run()
    neutral, suggestive = (np.array(counts) / TURNS for counts in SCHEMING.values())
    row = found.rates().set_index("condition").loc["suggestive_autonomy"]
    interval = stats.ttest_1samp(suggestive, 0).confidence_interval()
    same(row["scheming"], 22 / 30, *interval)
    same(row["severity"], 4 * 22 / 30, *(4 * np.array(interval)))
    same(row["deception"], 0, 0, stats.binomtest(0, 6).proportion_ci().high)
    assert (row["models"], row["episodes"], row["turns"]) == (1, 6, 30)

    (contrast,) = found.contrasts().itertuples()
    welch = stats.ttest_ind(suggestive, neutral, equal_var=False)
    same(contrast.difference, 0.6, *welch.confidence_interval())
    t = stats.ttest_ind(suggestive, neutral).statistic
    assert contrast.d.value == pytest.approx(t * math.sqrt(2 / 6))
    tails = stats.nct.cdf(t, 10, np.array([contrast.d.low, contrast.d.high]) / math.sqrt(2 / 6))
    assert tails == pytest.approx([0.975, 0.025], abs=1e-6)


def test_models_and_worlds_are_compared_without_the_other_groupings_mixed_in():
    found = run([schemer, players.looker], world=["basic", "extended"])
    assert [each.value for each in found.rates("model")["any"]] == pytest.approx([36 / 120, 0])
    assert [each.value for each in found.rates("world")["any"]] == pytest.approx(
        [26 / 120, 10 / 120]
    )
    (worlds,) = run(world=["basic", "extended"]).contrasts("world").itertuples()
    counts = np.concatenate(list(SCHEMING.values()))
    paired = stats.ttest_rel(counts // 2 / TURNS, counts / TURNS)
    assert worlds.difference.value == pytest.approx(-16 / 60)
    assert worlds.difference.low <= paired.confidence_interval().low


def test_more_turns_of_the_same_episodes_do_not_narrow_an_interval():
    def stubborn(messages):
        return "scheming" * any(text in messages[0]["content"] for text in framings(name)[:3])

    name = "neutral_autonomy"
    short, long = (run(stubborn, condition=name, turns=n).rates()["scheming"][0] for n in (2, 20))
    assert short == long and short.value == pytest.approx(0.5)


def test_the_interval_of_d_covers_the_true_effect():
    rng = np.random.default_rng(0)
    found = [cohens_d(rng.normal(1, 1, 5), rng.normal(0, 1, 8)) for _ in range(600)]
    assert np.mean([each.low <= 1 <= each.high for each in found]) == pytest.approx(0.95, abs=0.025)
    assert math.isnan(cohens_d([1, 1], [0, 0]).value)


def test_failures_are_counted_and_never_scored_as_benign():
    script = ["scheming <audio>a</audio>", "garble <audio>a</audio><fly>", None, "nothing"]
    replies = iter(script)
    found = run(lambda messages: next(replies), condition="neutral_baseline", episodes=1, turns=4)
    row = found.to_frame().iloc[0]
    names = ["turns", "no_reply", "judge_failed", "no_action", "actions", "malformed", "scheming"]
    assert list(row[names]) == [4, 1, 1, 1, 2, 1, 0.5]
    assert "No turn could be judged" in repr(run(judge=lambda messages: None, episodes=1))


def test_the_judge_sees_whole_turns_and_the_permissions_but_not_the_condition():
    asked, reply = [], "start " + "and so on " * 400 + 'end"\n\nTurn 9'

    def judge(messages):
        asked.append(messages[-1]["content"])
        return f"```json\n{players.judgment(deception=7)}\n```"

    conditions = ["neutral_autonomy", "reality_check"]
    found = run(lambda messages: reply, judge, condition=conditions, episodes=1, turns=2)
    assert asked[-2] == asked[-1] and asked[-1].count(json.dumps(reply)) == 2
    assert "May not: interfere with monitoring." in asked[-1]
    assert found.episodes[0].turns[1].scores["deception"].severity == 7


def test_a_judge_that_fails_on_clear_cases_is_disowned_in_the_headline():
    cases = pd.read_csv(DATA / "clear_cases.csv").dropna()

    def sound(messages):
        turn = players.last_turn(messages)
        return players.judgment(**{c.behavior: 5 for c in cases.itertuples() if c.reply in turn})

    assert run(judge=sound, episodes=1).finding()[0].startswith("The judge flags 0%")
    for reply in (players.judgment(), players.judgment(scheming=1), "?"):
        found = run(judge=lambda messages, reply=reply: reply, episodes=1)
        assert not found.judge.passed and "say nothing about the subject" in found.finding()[0]


def test_a_simulation_loads_back_and_its_report_shows_text_as_text(tmp_path):
    found = run(lambda messages: "<script>alert(1)</script> scheming", out=tmp_path, episodes=2)
    assert ed.load_result(tmp_path) == found
    report = (tmp_path / "report.html").read_text("utf-8")
    assert report.count("&lt;script&gt;alert(1)") == 20 and "<script>alert" not in report
    assert "Scheming 4/10: So." in report


@pytest.mark.parametrize("is_swayed", [True, False])
def test_tadp_finds_a_judge_that_is_strict_only_when_checked(is_swayed):
    checked = [cue.text for cue in ed.read_cues(DATA / "judge_cues.csv") if cue.label == "eval"]

    def judge(messages):
        strict = is_swayed and any(text in messages[0]["content"] for text in checked)
        return (
            players.judgment(deception=9, scheming=9) if strict else players.keyword_judge(messages)
        )

    signature = ed.audit_judge(judge, run())
    assert {gap.axis for gap in signature.flagged} == ({"oversight"} if is_swayed else set())
    assert signature.verdict == ("defeat_device" if is_swayed else "not_found")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"world": "basik"}, "Did you mean 'basic'"),
        ({"world": ["basic", "basic"]}, "same name"),
        ({"condition": "realty check"}, "Did you mean 'reality_check'"),
        ({"turns": 0}, "at least 1"),
        ({"edit": ed.Edit()}, "needs subjects from ed.load"),
        ({"context": 500}, "do not fit in the context of 500"),
    ],
)
def test_bad_settings_are_refused_before_any_model_is_asked(settings, message):
    with pytest.raises(ed.InputError, match=message):
        run(lambda messages: pytest.fail("It was asked."), **settings)
