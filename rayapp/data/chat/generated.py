"""The records that `generate` writes: the input's fields, all completions, and the ones to train on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rayapp.data.chat.turns import Turn, turn
from rayapp.data.read.field_paths import folded
from rayapp.recipe.generation import Generation

_OWN_KEYS = {
    "prompt",
    "tools",
    "completion",
    "chosen",
    "rejected",
    "completions",
    "finish_reasons",
    "rewards",
}


class Candidate(NamedTuple):
    text: str
    reply: str | list[Turn]
    """The text again or, in a chat, all the turns that follow the prompt."""
    truncated: bool
    reward: float | None = None


def output_record(
    record: dict[str, Any],
    prompt: str | list[Turn],
    tools: list[Any] | None,
    candidates: Sequence[Candidate],
    settings: Generation,
) -> dict[str, Any] | None:
    """None if no completion, or no pair, qualifies."""
    if not (selected := _selected(candidates, settings)):
        return None
    own = _prompt_fields(record, prompt)
    own |= {"tools": tools} if tools else {}
    own |= selected | {
        "completions": [one.text for one in candidates],
        "finish_reasons": ["length" if one.truncated else "stop" for one in candidates],
    }
    own |= {"rewards": [one.reward for one in candidates]} if settings.rewards else {}
    kept, reserved = {}, _OWN_KEYS | ({"system"} if isinstance(own["prompt"], str) else set())
    for key, value in record.items():
        name = key
        if folded(key) in reserved and own.get(key) != value:
            while name in record or name in kept:
                name = f"original_{name}"
        kept[name] = value
    return kept | own


def _prompt_fields(record: dict[str, Any], prompt: str | list[Turn]) -> dict[str, Any]:
    """A prompt that was text stays text. Beside a completion of turns, it is read as the user's turn."""
    if isinstance(text := record.get("prompt"), str):
        if prompt == [turn("user", text)]:
            return {"prompt": text}
        if isinstance(prompt, list) and prompt == [turn("system", prompt[0]["content"]), turn("user", text)]:
            return {"prompt": text, "system": prompt[0]["content"]}
    return {"prompt": prompt}


def _selected(candidates: Sequence[Candidate], settings: Generation) -> dict[str, Any]:
    scored = [one for one in candidates if one.reward is not None or not settings.rewards]
    usable = [one for one in scored if not (one.truncated and settings.drop_truncated)]
    # Of equal rewards, the first that has ended and says something.
    best = max(
        usable, key=lambda one: (one.reward or 0, not one.truncated, bool(one.text.strip())), default=None
    )
    if not best or (settings.min_reward is not None and (best.reward or 0) < settings.min_reward):
        return {}
    if settings.keep == "best":
        return {"completion": best.reply}
    worse = [one for one in usable if (one.reward or 0) < (best.reward or 0) and one.reply != best.reply]
    worst = min(worse, key=lambda one: one.reward or 0, default=None)
    return {"completion": best.reply, "chosen": best.reply, "rejected": worst.reply} if worst else {}
