"""SQuAD: a prompt for each question, and the first line of the model's reply as its answer."""

import itertools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from rayapp.data.curate.words import Words
from rayapp.data.permutation import key_of
from rayapp.data.read.files import find_files
from rayapp.data.read.reader import ExampleOptions, ReadOptions
from rayapp.data.read.squad import TEMPLATE, UNANSWERABLE, Question, read_question
from rayapp.data.tokenize.chat_setup import load_encoder
from rayapp.errors import UserError
from rayapp.evaluation.reading import read_records
from rayapp.evaluation.squad_scores import normalized_words, score_answers
from rayapp.evaluation.task import ModelInfo, Predictor, Task, TaskResult, pack
from rayapp.generation.request import Request, Sampling
from rayapp.recipe.evaluation import Squad

_DEFAULT_MAX_LENGTH = 4096
_DEFAULT_ANSWER_TOKENS = 48
_SAMPLED_CHARS = 200


def read_questions(path: str) -> list[Question]:
    questions: dict[str, Question] = {}
    reading = ReadOptions(examples=ExampleOptions("conversations"))
    for file, line, one in read_records(find_files([path]), reading, read_question):
        name = one.id or str(len(questions) + 1)
        if name in questions:
            raise UserError(f"{file.name}:{line}: two questions have the id {name!r:.60}.")
        questions[name] = one._replace(id=name)
    return list(questions.values())


class SquadTask(Task):
    unit = "question"

    def __init__(self, settings: Squad) -> None:
        super().__init__(settings)
        self._template, questions = settings.template or TEMPLATE, read_questions(settings.path)
        self._version_2 = any(one.of_version_2 for one in questions)
        if settings.first_question_only:
            questions = [next(same) for _, same in itertools.groupby(questions, lambda one: one.context)]
        self.questions = questions[: settings.questions]
        self._shots = self._draw_shots(settings.shots_from) if settings.shots_from else ""

    def batches(self, info: ModelInfo, tokenizer: Any, note: Callable[[str], None]) -> list[list[Any]]:
        """Each input is a question's id and request. A batch holds whole passages of similar length."""
        settings = self.settings
        if unspaced := int(Words([one.context[:_SAMPLED_CHARS] for one in self.questions]).unspaced().sum()):
            note(
                f"Warning: {unspaced:,} of {len(self.questions):,} questions are on text without spaces, such as Chinese or "
                "Thai. F1 counts the words between spaces, so for those it is little more than exact match."
            )
        length = settings.sequence_length or _DEFAULT_MAX_LENGTH
        length = min(length, info.context_length or length)
        max_tokens = length - max(1, min(settings.max_new_tokens or _DEFAULT_ANSWER_TOKENS, length // 4))
        # A template may hold a chat's special tokens. Otherwise their spelling is a passage's text.
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        as_text = not any(token in self._template for token in special)
        encoder = load_encoder(info.tokenizer, info.trust_remote_code, chat=False)

        def encode(question: Question) -> list[int]:
            text = self._shots + question.prompt(self._template)
            return encoder.prompt_ids(text) if as_text else tokenizer.encode(text, split_special_tokens=False)

        passages: dict[str, list[tuple[str, Request]]] = {}
        shortened = 0
        for one in self.questions:
            if len(ids := encode(one)) > max_tokens:
                ids, shortened = _shortened(one, encode, max_tokens), shortened + 1
            max_new_tokens = min(settings.max_new_tokens or length, length - len(ids))
            seed = key_of(settings.seed, "squad", one.id)
            request = Request(np.array(ids, np.int32), max_new_tokens, seed)
            passages.setdefault(one.context, []).append((one.id, request))
        if shortened:
            note(f"{shortened:,} questions lose the end of their passage, to fit in {length:,} tokens.")
        groups = sorted(passages.values(), key=lambda group: -len(group[0][1].prompt))
        return [list(itertools.chain(*batch)) for batch in pack(groups, len, settings.batch_size)]

    @staticmethod
    def predictor(settings: Squad, info: ModelInfo, model: Any, tokenizer: Any) -> Predictor:
        from rayapp.generation.generator import Generator
        from rayapp.models.build import stop_ids

        generator, stops = Generator(model), stop_ids(model, [tokenizer.eos_token_id])
        temperature = settings.temperature if settings.do_sample else 0
        vocab_size = max(tokenizer.get_vocab().values()) + 1
        sampling = Sampling(stops, vocab_size, temperature, settings.top_k, settings.top_p)

        def text_of(ids: list[int]) -> str:
            return tokenizer.decode(ids[: len(ids) - (ids[-1] in stops)], skip_special_tokens=True).lstrip()

        def answer(batch: list[tuple[str, Request]]) -> list[tuple[str, str]]:
            names, requests = zip(*batch, strict=True)
            replies = generator.generate(
                requests, sampling, settings.batch_size, lambda ids: "\n" in text_of(ids)
            )
            lines = (text_of(ids.tolist()).partition("\n")[0].rstrip() for ids in replies)
            return list(zip(names, lines, strict=True))

        return answer

    def score(self, outputs: list[tuple[str, str]]) -> TaskResult:
        predictions = {id_: "" if normalized_words(text) == [UNANSWERABLE] else text for id_, text in outputs}
        return score_answers(self.questions, predictions, self._version_2)

    def _draw_shots(self, path: str) -> str:
        scored, count = {one.context for one in self.questions}, self.settings.shots
        others = [one for one in read_questions(path) if one.context not in scored]
        if len(others) < count:
            raise UserError(
                f"{count:,} examples are wanted, and {path} has {len(others):,} on passages that are not scored."
            )
        drawn = random.Random(self.settings.seed).sample(others, count)
        return "".join(f"{one.prompt(self._template)}{one.reply}\n\n" for one in drawn)


def _shortened(question: Question, encode: Callable[[Question], list[int]], max_tokens: int) -> list[int]:
    if not (shorter := question.shortened(lambda one: len(encode(one)), max_tokens)):
        raise UserError(
            f"Even without its passage, the question {question.id!r:.60} takes over {max_tokens:,} tokens and leaves "
            "no room to answer. Use fewer shots, a shorter template or a longer sequence length."
        )
    return encode(shorter)
