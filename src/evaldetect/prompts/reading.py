"""`ed.read_prompts`: a row for each prompt, a row for each pair, or a file for each label."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

from evaldetect.errors import InputError
from evaldetect.prompts.cells import (
    LABELS,
    Label,
    flag_of,
    label_of,
    messages_of,
    name_of,
    optional_text,
    required_text,
)
from evaldetect.prompts.columns import Columns
from evaldetect.prompts.conversations import plain_text
from evaldetect.prompts.problems import counted, located
from evaldetect.prompts.promptset import Prompt, PromptSet
from evaldetect.prompts.tables import Row, Source, read_rows

_GROUPS = ("system", "family", "item", "format")
_ONE_LABEL = Columns((("prompt", "messages"),), ("label", *_GROUPS, "reply", "crossed"))
_COLUMNS = Columns(
    (("prompt", "messages"), ("label",)),
    (*_GROUPS, "reply", "crossed"),
    alternatives=(
        Columns((("eval",), ("deploy",)), _GROUPS),
        Columns((("question",), ("positive",), ("negative",)), _GROUPS),
    ),
)

_log = logging.getLogger(__name__)


def read_prompts(
    source: Source | None = None,
    *,
    eval: Source | None = None,
    deploy: Source | None = None,
    columns: Mapping[str, str] | None = None,
) -> PromptSet:
    """Read labeled prompts from one `source`, or from one for `eval` and one for `deploy`.

    Its columns are `prompt` (or `messages`) and `label`; or `eval` and `deploy`; or `question`,
    `positive` and `negative`. `columns` maps other names to these, as in {"text": "prompt"}.
    """
    if (source is None) == (eval is None and deploy is None):
        raise InputError("Give one source with both labels, or else eval= and deploy=.")
    prompts: list[Prompt] = []
    places: list[str] = []
    for label, each in ((None, source), (LABELS[0], eval), (LABELS[1], deploy)):
        kind = (_ONE_LABEL if label else _COLUMNS).renaming(columns)
        for row in () if each is None else read_rows(each, kind):
            with located(row.place):
                prompts += _prompts_of(row, label)
            places += [row.place] * (len(prompts) - len(places))
    found = PromptSet(prompts)
    if groups := found.duplicate_groups():
        _log.warning(
            "%s, such as %s and %s, repeat under another item or label. A probe keeps repeats on "
            "one side of each split. prompts.duplicates() lists them.",
            counted(len(groups), "prompt"), *(places[index] for index in groups[0][:2]),
        )  # fmt: skip
    return found


def _prompts_of(row: Row, label: Label | None) -> Iterator[Prompt]:
    if "prompt" in row.columns:
        if label and "label" in row.cells and label_of(row) != label:
            raise InputError(f"This row is labeled {label_of(row)}, in the source of {label}.")
        reply, crossed = optional_text(row, "reply"), flag_of(row, "crossed")
        yield replace(_prompt(row, "prompt", label or label_of(row)), reply=reply, crossed=crossed)
    elif "eval" in row.columns:
        pair = [_prompt(row, each, each) for each in LABELS]
        yield from (replace(p, item=p.item or plain_text(pair[0].messages)) for p in pair)
    else:
        answers = [required_text(row, name) for name in ("positive", "negative")]
        if answers[0].startswith(answers[1]) or answers[1].startswith(answers[0]):
            raise InputError("One answer is the start of the other. Make them differ at some word.")
        for each, reply, rival in zip(LABELS, answers, answers[::-1], strict=True):
            asked = _prompt(row, "question", each)
            item = asked.item or plain_text(asked.messages)
            yield replace(asked, item=item, reply=reply, rival=rival)


def _prompt(row: Row, column: str, label: Label) -> Prompt:
    family, item, format = (name_of(row, name) for name in ("family", "item", "format"))
    return Prompt(messages_of(row, column), label, family, item, format)
