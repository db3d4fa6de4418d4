"""The keys of `generate` over files."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from rayapp.recipe.evaluation import Precision
from rayapp.recipe.objective_settings import Reward, Tools
from rayapp.recipe.section import Section, Text
from rayapp.recipe.source import Source

SOURCE_KEYS = ("path", "exclude", "format", "documents", "quotes", "header", "transform", "columns", "system")
"""The keys of a recipe's source that say how to read prompts."""


class Generation(Section):
    source: Source
    """The prompts. Users give its `SOURCE_KEYS` beside the keys below."""
    on_bad_record: Literal["error", "skip"] = "error"
    chat: bool | None = None
    chat_template: Text | None = None
    template_arguments: dict[Text, Any] = {}
    n: Annotated[int, Field(ge=1, le=1024)] = 1
    max_new_tokens: PositiveInt = 100
    temperature: NonNegativeFloat = 0.8
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.95
    seed: int = 0
    stop: Annotated[list[Text], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)] = []
    tools: Tools = Tools()
    rewards: dict[Text, Reward] = {}
    keep: Literal["best", "pairs"] = "best"
    min_reward: float | None = None
    drop_truncated: bool = False
    batch_size: PositiveInt = 64
    """The completions that a worker samples at once."""
    precision: Precision = "auto"

    @property
    def prompts_at_once(self) -> int:
        return max(1, self.batch_size // self.n)

    def _conflicts(self) -> Iterator[str]:
        for key in () if self.rewards else self._changed(["keep", "min_reward"]):
            yield f"{key!r} goes by rewards, so name one, as with --reward module:function."
        if self.keep == "pairs" and self.n < 2:
            yield "a pair needs two completions, so give -n 2 or more."
        if self.n > 1 and not self.temperature:
            yield "at temperature 0 all completions of a prompt are the same. Raise it, or leave out -n."
        if self.chat is False and (keys := self.keys_for_a_chat):
            yield f"{keys[0]!r} is for a chat, and not for a text to continue."

    @property
    def keys_for_a_chat(self) -> list[str]:
        system = ["system"] if self.source.system else []
        return [*system, *self._changed(["chat_template", "template_arguments", "tools"])]
