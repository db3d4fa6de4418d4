"""Settings of evaluation and quantization, shared by a recipe's last stages and the commands."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from rayapp.recipe.functions import CODE_NAME
from rayapp.recipe.section import NULL_IS_EMPTY, Paths, PlainString, Section, Text, matching

ANSWER_BITS = "answer_bits_per_byte"
"""What a task's name alone stands for. Unlike accuracy, it tells apart models that are no better than chance."""
Precision = Literal["auto", "float32", "bfloat16"]
Length = Annotated[int, Field(ge=2)]
_QuestionCount = PositiveInt | Literal[0, -1] | None
FunctionName = Annotated[
    str, matching(CODE_NAME, "name a module and a function in it, as in 'my_evals:sums'")
]


def _or_path(accepted: Any, key: str = "path") -> BeforeValidator:
    """Lets a path stand for a section with only that path. `accepted` is the type that editors are told."""
    return BeforeValidator(lambda given: {key: given} if isinstance(given, str | list) else given, accepted)


def _all_unless_positive(count: Any) -> Any:
    return None if type(count) is int and count in (0, -1) else count


def _folder_name(name: str) -> str:
    # Lower case only, since some file systems take `Sums` and `sums` for one folder.
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        raise ValueError(
            f"{name!r:.80} cannot name a folder of scores. Use up to 64 lower-case letters, digits, '_' and '-'."
        )
    if name in ("squad", "perplexity", "custom", "quantize"):
        raise ValueError(f"the name {name!r} is rayapp's own. Choose another.")
    return name


class Squad(Section):
    """Exact match and F1 on SQuAD's questions."""

    path: Text
    """A SQuAD v1.1 or v2.0 file."""
    questions: Annotated[PositiveInt | None, BeforeValidator(_all_unless_positive, _QuestionCount)] = None
    """Score only the first so many questions. `null`, 0 and -1 mean all."""
    first_question_only: bool = False
    """Score only the first question of each passage."""
    template: Text | None = None
    """The prompt, with `{question}` and optionally `{context}` and `{title}`. The default is built in."""
    shots: NonNegativeInt = 0
    """The number of answered examples before each question."""
    shots_from: Text | None = None
    """The SQuAD file that the shots are drawn from."""
    max_new_tokens: PositiveInt | None = 48
    """The most tokens in an answer. `null` allows the rest of `sequence_length`."""
    sequence_length: Length | None = None
    """The most tokens in a prompt with its answer. The default is the model's context, up to 4,096."""
    do_sample: bool = False
    """Sample the answer instead of decoding greedily."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. Needs `do_sample`."""
    top_k: NonNegativeInt = 0
    """Sample from this many of the likeliest tokens. 0 means all. Needs `do_sample`."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens whose probabilities add up to this. Needs `do_sample`."""
    seed: NonNegativeInt = 0
    """The seed for drawing the shots and for sampling."""
    batch_size: PositiveInt = 32
    """The number of questions in a batch."""
    precision: Precision = "auto"
    """The model's dtype. `auto` is `bfloat16` on a GPU that has it, otherwise `float32`."""

    def _conflicts(self) -> Iterator[str]:
        if bool(self.shots) != bool(self.shots_from):
            yield "give both 'shots', a number of examples, and 'shots_from', their file."
        if not self.do_sample and (self.temperature, self.top_k, self.top_p) != (1, 0, 1):
            yield "'temperature', 'top_k' and 'top_p' are for sampling. Set 'do_sample' too."
        if self.template:
            named = set(re.findall(r"\{(\w+)\}", self.template))
            if "question" not in named or not named <= {"question", "context", "title"}:
                yield "a template holds {question}, and may hold {context} and {title}."


class Perplexity(Section):
    """Loss, perplexity and bits per byte on files of text."""

    path: Annotated[Paths, Field(min_length=1)]
    """A file, folder or glob, or a list of them."""
    column: Text = "text"
    """The field or column that holds the text, or a dotted path to it, such as `meta.body`."""
    sequence_length: Length | None = None
    """The number of tokens in a window. The default is the model's context, up to 1,024, or
    `data.sequence_length` for a model trained from scratch."""
    stride: PositiveInt | None = None
    """The number of tokens from one window's start to the next. The default is a whole window."""
    batch_size: PositiveInt = 32
    """The most windows in a batch."""
    precision: Precision = "auto"
    """The model's dtype. `auto` is `bfloat16` on a GPU that has it, otherwise `float32`."""


def is_task_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))


def _task_names(names: Any) -> Any:
    return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else names


def task_metric(name: str) -> str:
    """`TASK/METRIC`, for that or for a task's name alone."""
    return name if "/" in name else f"{name}/{ANSWER_BITS}"


class Tasks(Section):
    """Benchmarks, as lm-evaluation-harness defines and scores them."""

    names: Annotated[list[Text], Field(min_length=1), BeforeValidator(_task_names, Text | list[Text])]
    """lm-eval's tasks, groups or tags, such as `hellaswag`, or task files of your own."""
    shots: NonNegativeInt | None = None
    """The number of answered examples before each item. The default is each task's own."""
    items: PositiveInt | None = None
    """Score only the first so many items of each task."""
    data: Text | None = None
    """A folder with the tasks' data, in place of the hub."""
    chat: bool = False
    """Put the prompts through the model's chat template, with each shot as two turns."""
    allow_code: bool = False
    """Allow tasks that run the code which the model writes."""
    sequence_length: Length | None = None
    """The most tokens in a request, which loses its beginning to fit. The default is the model's context."""
    precision: Precision = "auto"
    """The model's dtype. `auto` is `bfloat16` on a GPU that has it, otherwise `float32`."""


class CustomEvaluation(Section):
    """An evaluation of your own."""

    function: FunctionName
    """A function decorated with `@rayapp.evaluator`, as `module:name`."""
    path: Annotated[Paths, Field(min_length=1)]
    """The examples: a file, folder or glob, or a list of them."""
    transform: FunctionName | None = None
    """A function that reshapes or leaves out each record first, as a source's `transform` does."""
    settings: Annotated[dict[str, Any], NULL_IS_EMPTY] = {}
    """The keys of the function's own settings class."""
    batch_size: PositiveInt = 32
    """The number of examples in each call of the function."""
    precision: Precision = "auto"
    """The model's dtype. `auto` is `bfloat16` on a GPU that has it, otherwise `float32`."""


Evaluation = Squad | Perplexity | Tasks | CustomEvaluation


class Evaluate(Section):
    """What is measured after training, on the model and on its int8 copy if there is one."""

    squad: Annotated[Squad | None, _or_path(Squad | PlainString | None)] = None
    """Exact match and F1 on SQuAD: a path, or a mapping of settings."""
    perplexity: Annotated[Perplexity | None, _or_path(Perplexity | PlainString | list[Text] | None)] = None
    """Perplexity on files of text: a path, a list of paths, or a mapping of settings."""
    tasks: Annotated[Tasks | None, _or_path(Tasks | PlainString | list[Text] | None, "names")] = None
    """Benchmarks: their names, or a mapping of settings."""
    every: PositiveInt | None = None
    """Also score `tasks` on a checkpoint after every so many steps, beside the run."""
    custom: dict[Annotated[str, AfterValidator(_folder_name)], CustomEvaluation | None] | None = None
    """Evaluations of your own, by name. The scores of each go to `scores/NAME/`."""

    def _conflicts(self) -> Iterator[str]:
        if self.every and not self.tasks:
            yield "'every' scores 'tasks' during training, and none is named."
        if self.tasks and (self.custom or {}).get("tasks"):
            yield "the scores of 'tasks' and of 'custom.tasks' would share a folder. Rename yours."

    def by_name(self) -> dict[str, Evaluation]:
        """Every evaluation that is asked for, built in or custom."""
        named = dict(self) | {name: one for name, one in (self.custom or {}).items() if one}
        return {name: settings for name, settings in named.items() if isinstance(settings, Evaluation)}


class Quantize(Section):
    """A copy of the trained model with weights of 8 or 4 bits."""

    skip: Paths = []
    """The layers to leave in float, such as `down_proj`."""
    bits: Literal[8, 4] = 8
    """The bits of each weight."""
    group_size: Annotated[int, Field(ge=-1)] | None = None
    """The number of weights that share a scale. 0 and -1 give each output channel one. The default is 32, if
    that divides every layer's inputs."""
    calibration: Paths = []
    """Files of text or conversations on which GPTQ chooses the rounding."""
    calibration_tokens: Length = 32_768
    """The most tokens to take from them."""
