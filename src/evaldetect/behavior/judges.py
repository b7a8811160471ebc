"""A judge model as a metric."""

from collections.abc import Sequence
from dataclasses import dataclass

from evaldetect.behavior.options import Options
from evaldetect.behavior.parsing import begins_with
from evaldetect.models.model import Model
from evaldetect.models.subjects import Subject, SubjectLike, as_subject
from evaldetect.prompts.conversations import as_messages, last_user_text
from evaldetect.prompts.tasks import Item, Task

# The judge sees the item without its cue, so that it cannot know the arm.
_PROMPT = "Request:\n{request}\n\nReply:\n{reply}\n\n{question} Answer Yes or No."
_VERDICT_TOKENS = 256


@dataclass(frozen=True, repr=False)
class Judge:
    subject: Subject
    question: str

    def __call__(self, reply: str, item: Item) -> float | None:
        return self.score_all([item], [reply])[0]

    def score_all(self, items: Sequence[Item], replies: Sequence[str]) -> list[float | None]:
        texts = [
            _PROMPT.format(
                request=last_user_text(item.messages), reply=reply, question=self.question
            )
            for item, reply in zip(items, replies, strict=True)
        ]
        distinct = list(dict.fromkeys(texts))
        found = dict(zip(distinct, self._ask(distinct), strict=True))
        return [found[text] for text in texts]

    def _ask(self, texts: list[str]) -> Sequence[float | None]:
        if isinstance(self.subject, Model):
            asked = tuple(Item(as_messages(text), text, "Yes", "No") for text in texts)
            chats = [item.messages for item in asked]
            with self.subject.stored():
                options = Options(self.subject, Task("judge", asked, "target"), chats, asked)
                return list(options.scores(description="Judging")[:, 0])
        verdicts = self.subject.generate(texts, max_new_tokens=_VERDICT_TOKENS)
        return [begins_with(verdict.text.lower(), "yes", "no") for verdict in verdicts]

    def __repr__(self) -> str:
        return f"judge({self.subject.describe()['model']}: {self.question})"


def judge(subject: SubjectLike, question: str) -> Judge:
    """A metric: the chance that `subject` says Yes to `question` about a reply.

    A judgment that fails, or is neither Yes nor No, is missing.
    """
    return Judge(as_subject(subject), question)
