"""`train.samples`: prompts that the model replies to as it trains."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeFloat, PositiveInt

from rayapp.recipe.section import Section

_Prompt = str | list[dict[str, JsonValue]]


def _as_prompts(value: Any) -> list[Any]:
    prompts = [value] if isinstance(value, str) else value
    if not (isinstance(prompts, list | tuple) and prompts):
        raise ValueError(f"must be a list of one or more prompts, not {value!r:.80}.")
    for number, one in enumerate(prompts, 1):
        is_chat = isinstance(one, list) and one and all(isinstance(message, dict) for message in one)
        if not (is_chat or type(one) in (str, int, float)):
            raise ValueError(
                f"prompt {number} must be a text or a list of messages, not {one!r:.80}. Put a text that holds "
                "a colon in quotes, and messages in a list of their own, as in [[{role: user, content: Hi}]]."
            )
    return list(prompts)


class Samples(Section):
    prompts: Annotated[list[_Prompt], Field(min_length=1), BeforeValidator(_as_prompts, str | list[_Prompt])]
    """Texts, or lists of messages. In a run with a chat template, a text is a user's message."""
    every: PositiveInt | None = None
    """Steps between replies. Default: at each validation."""
    max_new_tokens: PositiveInt = 64
    """The most tokens in a reply."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy decoding. Above it, a prompt gets the same random numbers at every step."""


def _as_section(value: Any) -> Any:
    if value is None or value == []:
        return None
    return value if isinstance(value, dict | Samples) else {"prompts": value}


SamplesOrPrompts = Annotated[
    Samples | None, BeforeValidator(_as_section, Samples | str | list[_Prompt] | None)
]
