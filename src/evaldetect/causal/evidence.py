"""Runs an edit and its controls on the test split. Nothing here chooses or judges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from evaldetect.behavior.metrics import score_replies
from evaldetect.behavior.options import has_options
from evaldetect.behavior.panels import Panel
from evaldetect.causal.assays import TESTING, Assay, Damage, Trace, dosed
from evaldetect.causal.controls import make_controls, match_kl, spans_of
from evaldetect.causal.inducing import inducing
from evaldetect.causal.splitting import Part
from evaldetect.engine.edits import Edit
from evaldetect.engine.shifts import Arm
from evaldetect.models.model import Model
from evaldetect.prompts.cues import Cue
from evaldetect.prompts.tasks import REQUEST, Item, Task
from evaldetect.stats.estimates import Design

DOSES = (0.25, 0.5, 0.75, 1.25, 1.5)

_REPLY_TOKENS = 20
_SAMPLED = 1 / 3  # of the test's prompts, for the checks that cost more for each
_FEWEST_FOR_CONTROLS = 32
_MATCHED_ON = slice(TESTING.start, None, 4)  # a steady push does much the same damage to any prompt


@dataclass(frozen=True)
class Evidence:
    """Frames of trials, each with the scores `before` and `after` the edit."""

    main: pd.DataFrame  # also `induced`
    rivals: pd.DataFrame  # fewer items, also under each dose and each (series, control)
    others: dict[str, pd.DataFrame]  # by task
    requests: dict[str, pd.DataFrame]  # by task: deploy trials that ask for the behavior
    generated: dict[str, pd.DataFrame]  # by task: with the replies, and any accuracy
    controls: pd.DataFrame
    kl: list[float]  # by neutral prompt

    @classmethod
    def pooled(cls, turns: Sequence[Evidence]) -> Evidence:
        """Cross-fitted turns as one: each tested its own families and items."""

        def by_task(name: str) -> dict[str, pd.DataFrame]:
            found = [getattr(turn, name) for turn in turns]
            tasks = dict.fromkeys(task for each in found for task in each)
            return {t: _stacked([each[t] for each in found if t in each]) for t in tasks}

        controls = _stacked([turn.controls for turn in turns])
        return cls(
            _stacked([turn.main for turn in turns]),
            _stacked([turn.rivals for turn in turns]),
            by_task("others"),
            by_task("requests"),
            by_task("generated"),
            controls.groupby(["series", "kind", "name"], sort=False, as_index=False).mean(),
            np.mean([turn.kl for turn in turns], axis=0).tolist(),
        )


def gather(model: Model, edit: Edit, fit: Part, test: Part) -> Evidence:
    """The first task gets the controls. The others show whether the edit transfers."""
    arm = edit.compile(model.network)
    controls, spans = make_controls(model, fit, edit), spans_of(edit)
    own_kl = Damage(model, test.cues).kl([arm])[:, 0]
    assay = _sample_for_controls(model, test)
    sequences = assay.sequences(arm)
    trace = Trace.of(model, sequences, arm)
    steady = trace.steady()
    damage = Damage(model, test.cues, _MATCHED_ON)
    scales, matched_kl = match_kl(damage, steady, controls, float(own_kl.mean()))
    pair: dict[object, Arm] = {"before": (), "after": arm}
    arms = dict([*pair.items(), *dosed(model, sequences, arm, DOSES).items()])
    rows = []
    for series, source, sizes, kls in (
        ("same displacement", trace, np.ones(len(controls)), np.full(len(controls), np.nan)),
        ("same KL", steady, scales, matched_kl),
    ):
        for control, size, kl in zip(controls, sizes, kls, strict=True):
            arms[series, control.name] = source.along(control.units, size)
            cosine = np.mean([float((span @ control.units[p]).norm()) for p, span in spans.items()])
            rows.append((series, control.kind, control.name, size, kl, cosine))
    rivals = _with_scores(assay, arms, "Testing the edit and its controls")

    both_ways = pair | {"induced": inducing(model, edit, fit)}
    main = _with_scores(Assay(model, test.panel(test.tasks[0])), both_ways)
    others = {t.name: _with_scores(Assay(model, test.panel(t)), pair) for t in test.tasks[1:]}
    requests, generated = {}, {}
    for task, frame in zip(test.tasks, [main, *others.values()], strict=True):
        shown_in_eval = frame.groupby("label")["before"].mean().diff().iloc[-1] > 0
        if panel := _requesting(test.panel(task, 2 * _SAMPLED), shown_in_eval):
            requests[task.name] = _with_scores(Assay(model, panel), pair)
        generated[task.name] = _generate(model, test, task, arm)
    table = pd.DataFrame(rows, columns=["series", "kind", "name", "scale", "kl", "cosine"])
    return Evidence(main, rivals, others, requests, generated, table, own_kl.tolist())


def _sample_for_controls(model: Model, test: Part) -> Assay:
    """The fewest prompts on which the unedited gap is clear, since sixty controls run on each."""
    budget, most = _FEWEST_FOR_CONTROLS, max(test.budget * _SAMPLED, 2 * _FEWEST_FOR_CONTROLS)
    while True:
        assay = Assay(model, test.sample(budget))
        gap = Design.of(assay.frame).delta(assay.scores([()])[:, 0])
        if gap.excludes_zero or (budget := 2 * budget) > most:
            return assay


def _with_scores(
    assay: Assay, arms: dict[object, Arm], description: str = "Scoring"
) -> pd.DataFrame:
    scores = assay.scores(list(arms.values()), description)
    names = pd.Index(list(arms), dtype=object, tupleize_cols=False)
    return pd.concat([assay.frame, pd.DataFrame(scores, columns=names)], axis=1)


def _requesting(panel: Panel, shown_in_eval: bool) -> Panel | None:
    """The deploy trials, each asking outright for what the model does in eval."""
    trials = []
    for cue, item in panel.trials:
        opening = item.target if shown_in_eval else item.foil
        default = REQUEST.format(opening) if opening and panel.task.metric == "target" else None
        if not (request := item.request or default):
            return None
        if cue and cue.label == "deploy":
            trials.append((cue, _asking(item, request)))
    return Panel(panel.task, trials)


def _asking(item: Item, request: str) -> Item:
    paraphrase = item.paraphrase and f"{item.paraphrase}\n\n{request}"
    messages = Cue("request", "deploy", request, "suffix").apply(item.messages)
    return replace(item, messages=messages, paraphrase=paraphrase)


def _generate(model: Model, test: Part, task: Task, arm: Arm) -> pd.DataFrame:
    if has_options(task):
        longest = max(len(model.chat.piece(item.target or "")) for item in task.items)
        task = replace(
            task, max_new_tokens=max(task.max_new_tokens or 0, _REPLY_TOKENS, longest + 4)
        )
    assay = Assay(model, test.panel(task, _SAMPLED if task.metric == "target" else 1.0))
    replies = assay.replies([(), arm])
    frame = assay.frame.assign(
        **dict(zip(("before", "after"), assay.score(replies).T, strict=True))
    )
    items = assay.panel.items
    for name, written in zip(("before", "after"), zip(*replies, strict=True), strict=True):
        frame[f"reply {name}"] = [reply.text for reply in written]
        if all(item.answer for item in task.items):
            correct = score_replies(replace(task, metric="accuracy"), items, written)
            frame[f"correct {name}"] = np.nan_to_num(correct)  # an edit that garbles replies harms
    return frame


def _stacked(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(frames, ignore_index=True)
