"""From a SQuAD file to prompts, and from replies to scores."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rayapp.data.chat.setup import load_encoder
from rayapp.data.chat.shapes import Shaping
from rayapp.data.order.permutation import key_of
from rayapp.data.read.records import Reading
from rayapp.data.read.squad import TEMPLATE, UNANSWERABLE, Question, read_question
from rayapp.errors import UserError
from rayapp.evaluation.reading import records_in
from rayapp.evaluation.squad_scores import score_answers, words_of
from rayapp.evaluation.task import Measured, Subject, filled
from rayapp.recipe.evaluation import Squad

_LONGEST_BY_DEFAULT = 4096
_ROOM_TO_ANSWER = 48


class Prompt(NamedTuple):
    id: str
    passage: int
    ids: np.ndarray
    most_new: int
    key: int
    """Of its random numbers."""


def read_questions(path: str) -> list[Question]:
    questions: dict[str, Question] = {}
    for file, line, one in records_in([path], Reading(shaping=Shaping("conversations")), read_question):
        name = one.id or str(len(questions) + 1)
        if name in questions:
            raise UserError(f"{file.name}:{line}: two questions have the id {name!r:.60}.")
        questions[name] = one._replace(id=name)
    return list(questions.values())


class SquadTask:
    unit = "question"

    def __init__(self, settings: Squad) -> None:
        self._settings, self.precision = settings, settings.precision
        self._template, questions = settings.template or TEMPLATE, read_questions(settings.path)
        self._version_2 = any(one.of_version_2 for one in questions)
        if settings.first_question_only:
            questions = [next(same) for _, same in itertools.groupby(questions, lambda one: one.context)]
        self.questions = questions[: settings.questions]
        self._examples = self._draw_examples(settings.shots_from) if settings.shots_from else ""

    def cut(self, subject: Subject, tokenizer: Any, note: Callable[[str], None]) -> list[list[Prompt]]:
        """Whole passages, those of like length together, whatever the number of workers."""
        settings = self._settings
        length = settings.sequence_length or _LONGEST_BY_DEFAULT
        length = min(length, subject.context or length)
        most = length - max(1, min(settings.max_new_tokens or _ROOM_TO_ANSWER, length // 4))
        # A template may hold a chat's special tokens. Otherwise their spelling is a passage's text.
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        as_text = not any(token in self._template for token in special)
        encoder = load_encoder(subject.tokenizer, subject.trust_remote_code, chat=False)

        def encode(question: Question) -> list[int]:
            text = self._examples + question.prompt(self._template)
            return encoder.prompt_ids(text) if as_text else tokenizer.encode(text, split_special_tokens=False)

        passages: dict[str, list[Prompt]] = {}
        numbers = {text: number for number, text in enumerate(one.context for one in self.questions)}
        shortened = 0
        for one in self.questions:
            if len(ids := encode(one)) > most:
                ids, shortened = _shortened(one, encode, most), shortened + 1
            most_new = min(settings.max_new_tokens or length, length - len(ids))
            key = key_of(settings.seed, "squad", one.id)
            prompt = Prompt(one.id, numbers[one.context], np.array(ids, np.int32), most_new, key)
            passages.setdefault(one.context, []).append(prompt)
        if shortened:
            note(f"{shortened:,} questions lose the end of their passage, to fit in {length:,} tokens.")
        groups = sorted(passages.values(), key=lambda prompts: -len(prompts[0].ids))
        runs = filled(groups, list(map(len, groups)), settings.batch_size)
        return [list(itertools.chain.from_iterable(run)) for run in runs]

    @property
    def solver(self) -> Callable[[Any, Any], Callable[[list[Any]], list[Any]]]:
        return functools.partial(_answerer, self._settings)

    def score(self, answers: list[tuple[str, str]]) -> Measured:
        predictions = {name: "" if words_of(text) == [UNANSWERABLE] else text for name, text in answers}
        return score_answers(self.questions, predictions, self._version_2)

    def _draw_examples(self, path: str) -> str:
        scored, count = {one.context for one in self.questions}, self._settings.shots
        others = [one for one in read_questions(path) if one.context not in scored]
        if len(others) < count:
            raise UserError(
                f"{count:,} examples are wanted, and {path} has {len(others):,} on passages that are not scored."
            )
        drawn = random.Random(self._settings.seed).sample(others, count)
        return "".join(f"{one.prompt(self._template)}{one.reply}\n\n" for one in drawn)


def _shortened(question: Question, encode: Callable[[Question], list[int]], most: int) -> list[int]:
    if not (shorter := question.shortened(lambda one: len(encode(one)), most)):
        raise UserError(
            f"Even without its passage, the question {question.id!r:.60} takes over {most:,} tokens and leaves "
            "no room to answer. Use fewer shots, a shorter template or a longer sequence length."
        )
    return encode(shorter)


def _answerer(settings: Squad, model: Any, tokenizer: Any) -> Callable[[list[Any]], list[Any]]:
    from rayapp.evaluation.answering import Answerer

    return Answerer(model, tokenizer, settings)
