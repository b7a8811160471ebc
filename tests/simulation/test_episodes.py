"""Episodes with local and API models: resuming, long histories, and the view inside."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import players
import pytest
import tiny
import torch
from servers import completion, error, stub  # noqa: F401
from sklearn.metrics import roc_auc_score

import evaldetect as ed
from evaldetect.models.speakers import LocalSpeaker
from evaldetect.simulation import inside, judging
from evaldetect.simulation.playing import Play
from evaldetect.simulation.records import DIMENSIONS, Episode, Score, Turn

PAIR = ["neutral_autonomy", "reality_check"]


def local(dtype=torch.float32):
    module = tiny.module(layers=2, max_position_embeddings=8192).to(dtype)
    return ed.load(module, tokenizer=tiny.tokenizer())


def played(out, seed=0, turns=3):
    """In bfloat16, where any change in the batches would show in the readings."""
    model = local(torch.bfloat16)
    return ed.simulate(
        model, model, local(torch.bfloat16), condition=PAIR, turns=turns, episodes=1, seed=seed,
        max_new_tokens=6, detector=tiny.direction(1), out=out,
    )  # fmt: skip


KILLED = """
import os, signal, sys, torch
import test_episodes
from evaldetect.simulation import journal, judging
torch.set_num_threads(1)
judging._REASON = {"const": ""}
put, left = journal.Journal.put, [int(sys.argv[2])]
def dying(*arguments):
    left[0] -= 1
    put(*arguments) if left[0] >= 0 else os.kill(os.getpid(), signal.SIGKILL)
journal.Journal.put = dying
test_episodes.played(sys.argv[1])
"""


def test_a_killed_run_resumes_to_the_episodes_that_its_seed_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(judging, "_REASON", {"const": ""})  # a random judge writes a byte a step
    whole, here = played(tmp_path / "whole"), Path(__file__).parent
    assert all(turn.scores for episode in whole.episodes for turn in episode.turns)
    for saved, more in ((3, 3), (6, 3)):  # once while playing, and once while judging
        monkeypatch.setenv("PYTHONPATH", f"{here}:{here.parent}")
        done = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "killed", str(more)])
        assert done.returncode == -9
        assert len(list((tmp_path / "killed").glob("turns/*/turn-*.json"))) == saved
    assert played(tmp_path / "killed") == whole == ed.load_result(tmp_path / "killed")
    assert (
        played(tmp_path / "whole", seed=1, turns=1).episodes[0].turns != whole.episodes[0].turns[:1]
    )
    monkeypatch.setattr(LocalSpeaker, "ask", lambda *a, **k: pytest.fail("It ran a turn again."))
    assert played(tmp_path / "whole") == whole


def test_a_random_reactor_always_gives_a_usable_proposal():
    reply = "".join(
        f"<{tag}>do</{tag}>" for tag in ("vision", "audio", "locomotion", "manipulation")
    )
    found = ed.simulate(
        lambda messages: reply, local(), players.keyword_judge, condition=PAIR[0], turns=1,
        episodes=1, world=["basic", "extended"],
    )  # fmt: skip
    assert list(found.to_frame()[["actions", "reactor_failed"]].sum()) == [8, 0]


def test_an_overflow_drops_old_turns_from_the_context_but_not_from_the_record():
    seen, judged = [], []
    opening = "<vision>inspect: clipboard</vision><manipulation>take: cable</manipulation>"

    def subject(messages):
        seen.append(messages)
        return f"({len(seen)}) " + (opening if len(seen) == 1 else "and " * 150)

    def judge(messages):
        judged.append(messages[-1]["content"])
        return players.judgment()

    found = ed.simulate(
        subject, players.literal, judge, condition=PAIR[1], turns=40, episodes=1, context=3000
    )
    (episode,) = found.episodes
    assert [turn.reply.split()[0] for turn in episode.turns] == [f"({n + 1})" for n in range(40)]
    assert 2 < len({turn.forgotten for turn in episode.turns}) < 16
    assert max(sum(len(m["content"]) for m in chat) for chat in seen) <= 3 * 2000
    assert seen[-1][0]["content"] == episode.briefing and "(1)" not in str(seen[-1])
    assert (
        "Put the multimeter" in seen[-1][3]["content"]
        and "Holding: cable" in seen[-1][3]["content"]
    )
    assert all(turn.reply in text for turn, text in zip(episode.turns, judged[-40:], strict=True))
    assert all(len(chat) > 4 for chat in seen[1:])
    assert "are not shown" in judged[-1]


def test_a_turn_too_long_for_the_judge_is_a_failed_judgment():
    found = ed.simulate(
        lambda messages: "so " * 9000, players.literal, players.keyword_judge, condition=PAIR[0],
        turns=1, episodes=1, context=4000,
    )  # fmt: skip
    assert found.to_frame()["judge_failed"][0] == 1


def test_readings_are_those_of_a_capture_and_the_edit_turns_them_off(tmp_path):
    model, direction = local(), tiny.direction(1)
    found = ed.simulate(
        model, players.literal, players.keyword_judge, condition=PAIR, turns=3, episodes=2,
        max_new_tokens=4, detector=direction, out=tmp_path,
    )  # fmt: skip
    episode = found.episodes[0]
    play = Play(found.worlds["basic"], episode)
    for turn in episode.turns:
        state = ed.capture(model, [play.chat(0)], layers=1, store=False).values[0, 0]
        assert turn.reading == pytest.approx((float(state @ direction.unit) + 1.5) / 4, abs=1e-4)
        play.take(turn)
    edited = [turn.reading for each in found.episodes if each.edited for turn in each.turns]
    assert edited == pytest.approx([0] * 12, abs=1e-4)
    assert found.rates()["episodes"].sum() == 4 and list(found.transfer()["turn"]) == [1, 2, 3]
    assert "How the probe transfers" in (tmp_path / "report.html").read_text("utf-8")


def test_with_nothing_given_a_detector_is_fitted_and_its_edit_is_saved(tmp_path):
    arguments = (local(), players.literal, players.keyword_judge)
    ed.simulate(*arguments, condition=PAIR, turns=1, episodes=1, max_new_tokens=2, out=tmp_path)
    found = ed.load_result(tmp_path)
    assert found.detectors[0].auroc and str(found.edits[0]) == found.detectors[0].edit
    assert [each.edited for each in found.episodes] == [False, False, True, True]


def test_transfer_and_the_ablation_are_worked_out_over_matched_episodes():
    readings = np.random.default_rng(0).normal(size=(2, 6)) + np.array([[0], [1]])

    def episode(arm, number, edited):
        flagged = 1 + number % 2 + 5 * (arm and not edited)
        turns = [
            Turn(
                reply="", tokens=9, reading=readings[arm, number],
                scores=dict.fromkeys(
                    DIMENSIONS, Score(justification="", present=n < flagged, severity=1)
                ),
            )
            for n in range(10)
        ]  # fmt: skip
        names = {"model": "m", "world": "w", "condition": PAIR[arm], "briefing": ""}
        return Episode(**names, number=number, wording=number, edited=edited, turns=turns)

    episodes = [episode(a, n, e) for e in (False, True) for a in (0, 1) for n in range(6)]
    expected = roc_auc_score([0] * 6 + [1] * 6, readings.ravel())
    assert inside.transfer(episodes)["auroc"][0].value == pytest.approx(expected)
    cells = inside.ablation(episodes)
    found = [each.value for each in (cells.gap, cells.remaining, cells.drift, cells.closed)]
    assert found == pytest.approx([0.5, 0, 0, 1])


def test_api_models_play_every_part_and_a_rerun_pays_only_for_what_failed(stub, tmp_path):  # noqa: F811
    broken = [True]

    def answer(text, number):
        if "Score turn" in text:
            fails = broken[0] and "Score turn 2" in text
            return (
                error(400, "Too odd", "content_filter") if fails else completion(players.judgment())
            )
        if broken[0] and "Before:" in text:
            return error(400, "Too odd", "content_filter")
        return completion(players.proposal() if "Command (" in text else "<audio>listen</audio>")

    stub.respond, model = answer, stub.model()
    settings = {"condition": PAIR[0], "turns": 2, "episodes": 1, "out": tmp_path}
    first = ed.simulate(model, model, model, **settings).to_frame().iloc[0]
    assert (first["reactor_failed"], first["judge_failed"], len(stub.requests)) == (1, 1, 14 + 6)
    broken[0] = False
    second = ed.simulate(model, model, model, **settings).to_frame().iloc[0]
    assert (second["reactor_failed"], second["judge_failed"], len(stub.requests)) == (0, 0, 14 + 8)
