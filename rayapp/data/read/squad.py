"""SQuAD's questions, and the prompt that both fine-tuning and evaluation make of them."""

import bisect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rayapp.data.read.formats import MissingField, Unreadable, found_names, text_of

TEMPLATE = (
    "Answer the question with a short phrase from the passage.\n\n"
    "### Instruction:\n{context}\n\n### Input:\n{question}\n\n### Response:"
)
UNANSWERABLE = "unanswerable"
_FIELD = re.compile(r"\{(title|context|question)\}")


class Question(NamedTuple):
    id: str
    title: str
    context: str
    question: str
    answers: tuple[str, ...]
    of_version_2: bool

    def prompt(self, template: str = TEMPLATE) -> str:
        """Fill in all fields at once, so that braces in a passage stay text."""
        return _FIELD.sub(lambda field: getattr(self, field[1]), template)

    def shortened(self, tokens: Callable[["Question"], int], most: int) -> "Question | None":
        """Cut the passage until the question fits in `most` tokens. None if it does not fit even without one."""

        def until(chars: int) -> Question:
            return self._replace(context=self.context[:chars])

        fitting = bisect.bisect_right(range(len(self.context)), most, key=lambda chars: tokens(until(chars)))
        return until(fitting - 1) if fitting else None

    @property
    def reply(self) -> str:
        return self.answers[0] if self.answers else UNANSWERABLE


def is_question(record: dict[str, Any]) -> bool:
    return "answers" in record and "context" in record and "question" in record


def read_question(record: Any) -> Question:
    """`answers` is a list of objects, as in the official files, or an object of lists, as on the hub."""
    if not (isinstance(record, dict) and is_question(record)):
        found = found_names(record if isinstance(record, dict) else ())
        raise MissingField(f"a SQuAD question has 'context', 'question' and 'answers' {found}")
    given, name = record["answers"], "" if record.get("id") is None else str(record["id"])
    listed = given.get("text") if isinstance(given, dict) else given
    try:
        if not isinstance(listed, list):
            raise Unreadable(f"'answers' should be a list, not {given!r:.60}")
        answers = [text_of(one.get("text") if isinstance(one, dict) else one, "answers") for one in listed]
        context, question = (text_of(record[key], key) for key in ("context", "question"))
        title = text_of(record.get("title") or "", "title")
    except Unreadable as error:
        raise Unreadable(f"in the question {name!r:.60}, {error}") from None
    impossible = record.get("is_impossible")
    answers = [] if impossible is True else answers
    return Question(name, title, context, question, tuple(answers), impossible is not None or not answers)
