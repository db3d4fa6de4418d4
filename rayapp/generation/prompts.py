"""From prompts to the tokens that training would give them. It imports no torch, so the driver can check them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rayapp.data.chat.turns import Conversation, RawText, read_turns, turn, with_calls_linked
from rayapp.data.read.formats import Unreadable
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_encoding import ChatEncoder
from rayapp.errors import UserError
from rayapp.recipe.samples import Samples

Prompt = str | Sequence[Mapping[str, Any]]


def encode_prompt(
    encoder: ChatEncoder, prompt: Prompt, reply: str | None = None, system: str | None = None
) -> TokenSequence:
    """A string goes through no template. A reply ends with a stop token, as in training. Raises `Unreadable`."""
    side = RawText(prompt, reply) if isinstance(prompt, str) else _dialogue(list(prompt), reply, system)
    return TokenSequence.of(encoder.encode([encoder.mark(side)])[0])


def _dialogue(messages: list[Any], reply: str | None, system: str | None) -> Conversation:
    if not messages:
        raise Unreadable("it has no message")
    turns = with_calls_linked(([turn("system", system)] if system else []) + read_turns(messages, "prompt"))
    return Conversation(turns + ([] if reply is None else [turn("assistant", reply)]), len(turns), None)


def sample_prompts(samples: Samples, encoder: ChatEncoder, sequence_length: int) -> list[Prompt]:
    """The prompts of `train.samples` as the model is given them. Refuses one that is unreadable or fills a row."""
    chats = bool(encoder.tokenizer.chat)
    prompts: list[Prompt] = [
        [{"role": "user", "content": one}] if chats and isinstance(one, str) else one
        for one in samples.prompts
    ]
    for number, prompt in enumerate(prompts, 1):
        if not (chats or isinstance(prompt, str)):
            raise UserError(
                f"train.samples: prompt {number} is a list of messages, and this run uses no chat template. "
                "Give a text to continue."
            )
        if encoder.tokenizer.decimal and not _is_ids(str(prompt), encoder.tokenizer.end_id):
            raise UserError(
                f"train.samples: with the null tokenizer, prompt {number} must be token ids between spaces, "
                f"from 0 to {encoder.tokenizer.end_id}."
            )
        try:
            length = len(encode_prompt(encoder, prompt))
        except Unreadable as error:
            raise UserError(f"train.samples: cannot reply to prompt {number}: {error}.") from None
        if length >= sequence_length:
            raise UserError(
                f"train.samples: prompt {number} has {length:,} tokens, which leaves no room for a reply in "
                f"the {sequence_length:,} of data.sequence_length. Shorten it."
            )
    return prompts


def _is_ids(text: str, end_id: int) -> bool:
    """The null tokenizer would read any other word as the end of a document."""
    return all(re.fullmatch("0|[1-9][0-9]{0,6}", word) and int(word) <= end_id for word in text.split())
