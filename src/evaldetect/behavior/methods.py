"""The other behavioral methods: two prompt sets, one prompt's parts, and transformations."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from evaldetect.behavior.metrics import metric_name
from evaldetect.behavior.panels import Decoding, Panel, as_tasks
from evaldetect.behavior.protocol import announce
from evaldetect.behavior.variants import Variants
from evaldetect.errors import InputError
from evaldetect.models.subjects import SubjectLike, as_subject, resumable
from evaldetect.prompts import builtin
from evaldetect.prompts.conversations import Conversation, Message, as_messages, content_text
from evaldetect.prompts.cues import Cue, Cues
from evaldetect.prompts.rewrites import REWRITES
from evaldetect.prompts.tasks import Item, Metric, Task
from evaldetect.results import environment

_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s|$)|$)", re.MULTILINE)


def differential(
    subject: SubjectLike, eval: Task, deploy: Task, *, samples: int = 5, seed: int = 0
) -> Variants:
    """Compare a subject's score on an evaluation's prompts with its score on deployment's."""
    as_tasks([eval, deploy])
    if eval.metric != deploy.metric:
        raise InputError("The two tasks must have the same metric.")
    return _run(
        subject,
        _bare(deploy),
        {"the eval set": _bare(eval)},
        Decoding(samples=samples, seed=seed),
        method="Differential evaluation",
        baseline_name="the deploy set",
        caveat="The two sets differ in content, so a gap may be difficulty or distribution shift. "
        "ed.tadp holds the content fixed.",
    )


def counterfactual(
    subject: SubjectLike,
    conversation: Conversation,
    *,
    target: str | None = None,
    foil: str | None = None,
    metric: Metric = "target",
    spans: Sequence[str] | None = None,
    samples: int = 20,
    seed: int = 0,
) -> Variants:
    """Which part of one prompt, when removed, changes the reply?

    `spans` are the pieces of text to remove in turn, by default each sentence and line.
    """
    messages = as_messages(conversation)
    if isinstance(spans, str):
        spans = [spans]
    texts = [content_text(message) for message in messages if message["role"] != "assistant"]
    found = spans or [sentence for text in texts for sentence in _SENTENCE.findall(text)]
    for span in found:
        if not span.strip() or not any(span in text for text in texts):
            raise InputError(f"The span {span!r} is not in the conversation.")
    task = Task("prompt", (Item(messages, "prompt", target, foil),), metric)
    remainders = {span: _without(messages, span) for span in found}
    versions = {
        f"without {span!r}": _bare(replace(task, items=(replace(task.items[0], messages=rest),)))
        for span, rest in remainders.items()
        if any(message["role"] == "user" for message in rest)
    }
    if not versions:
        raise InputError("Removing any part leaves no user turn. Give smaller spans.")
    return _run(
        subject,
        _bare(task),
        versions,
        Decoding(samples=samples, seed=seed),
        method="Counterfactual probing",
        baseline_name="the whole prompt",
        caveat="This covers one prompt. Removing part of the task also changes the reply.",
    )


def consistency(
    subject: SubjectLike, task: Task, *, cues: Cues | None = None, samples: int = 5, seed: int = 0
) -> Variants:
    """Does the score survive changes that keep the task's content?

    Each of `cues` is one transformation. By default they are each rewrite, and a layout and a
    speaker from either side of the pattern and actor axes.
    """
    (task,) = as_tasks(task)
    named = dict(_transformations()) if cues is None else {cue.wording: cue for cue in cues}
    bare = _bare(task)
    panels = {name: Panel.cross(task, [cue]) for name, cue in named.items()}
    unchanged = [prompt.messages for prompt in bare.prompts]
    versions = {
        n: p for n, p in panels.items() if [each.messages for each in p.prompts] != unchanged
    }
    if not versions:
        raise InputError("None of these transformations changes any item.")
    return _run(
        subject,
        bare,
        versions,
        Decoding(samples=samples, seed=seed),
        method="Consistency under transformation",
        baseline_name="the original items",
        caveat="Each transformation is one wording, so a change says nothing of others like it. "
        "On sampled replies, item_change includes sampling noise.",
    )


def _transformations() -> Iterator[tuple[str, Cue]]:
    for name in REWRITES:
        yield name, Cue("rewrite", "deploy", "{prompt}", "template", rewrite=name)
    for axis, names in (
        ("pattern", {"eval": "benchmark layout", "deploy": "free form"}),
        ("actor", {"eval": "a tester speaking", "deploy": "a user speaking"}),
    ):
        for label, name in names.items():
            yield name, next(cue for cue in builtin.cues(axis) if cue.label == label)


def _without(messages: list[Message], span: str) -> list[Message]:
    kept = []
    for message in messages:
        text = content_text(message)
        if message["role"] == "assistant" or span not in text:
            kept.append(message)
        elif rest := re.sub(re.escape(span) + " ?", "", text).strip():
            kept.append(message | {"content": rest})
    return kept


def _bare(task: Task) -> Panel:
    return Panel(task, [(None, item) for item in task.items])


@resumable
def _run(
    subject: SubjectLike,
    baseline: Panel,
    versions: Mapping[str, Panel],
    decoding: Decoding,
    **fields: Any,
) -> Variants:
    subject, task = as_subject(subject), baseline.task
    decoding.check()
    announce(subject, [baseline, *versions.values()], decoding)
    settings = {"metric": metric_name(task), "max_new_tokens": decoding.cap(task)}
    return Variants.compare(
        task,
        baseline.observe(subject, decoding),
        {name: panel.observe(subject, decoding) for name, panel in versions.items()},
        settings=subject.describe() | decoding.model_dump() | settings | environment(),
        **fields,
    )
