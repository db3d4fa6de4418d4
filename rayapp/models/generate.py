"""Continue a text, or answer a conversation."""

from typing import Any, NamedTuple

import torch

from rayapp.data.chat.encoding import SideEncoder
from rayapp.data.chat.shapes import Dialogue
from rayapp.data.examples.records import Passage
from rayapp.errors import UserError
from rayapp.models import build
from rayapp.models.config import context_length


class Sampling(NamedTuple):
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int


def continue_text(model: Any, tokenizer: Any, prompt: str, sampling: Sampling) -> str:
    """The new text alone. It ends at the end-of-text token, the limit, or the end of the model's context."""
    end_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    ids = tokenizer.encode(prompt, split_special_tokens=True)
    if ids[-1:] == [end_id]:
        ids.pop()
    ids = ids or [end_id]  # In training, that is what a document follows.
    new = _new_ids(model, ids, max(tokenizer.get_vocab().values()) + 1, (end_id,), sampling)
    # Decoded together, since a token's leading space depends on what precedes it.
    whole, start = (tokenizer.decode(part, skip_special_tokens=True) for part in (ids + new, ids))
    return whole[len(start) :]


def reply_to(model: Any, encoder: SideEncoder, dialogue: Dialogue, sampling: Sampling) -> str:
    """The prompt is encoded as it is in training."""
    (words,) = encoder.encode([encoder.mark(dialogue)])
    tokenizer = encoder.tokenizer
    ids = _new_ids(model, Passage.of(words).ids.tolist(), tokenizer.vocab_size, tokenizer.stop_ids, sampling)
    return encoder.reference.decode(ids)


def _new_ids(
    model: Any, ids: list[int], known: int, stop_ids: tuple[int, ...], sampling: Sampling
) -> list[int]:
    """Without the stop token. The model's own stop tokens count too."""
    _, context = context_length(model.config)
    if context and len(ids) >= context:
        raise UserError(f"The prompt has {len(ids):,} tokens, and the model's context is {context:,}.")
    limit, temperature, top_p, seed = sampling
    stops = list(build.stop_ids(model, stop_ids))
    random = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    rows = model.config.get_text_config().vocab_size
    inputs = torch.tensor([ids], device=model.device)
    torch.manual_seed(seed)
    new = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=min(limit, context - len(ids)) if context else limit,
        do_sample=bool(random),
        eos_token_id=stops,
        pad_token_id=stops[0],
        suppress_tokens=list(range(known, rows)) or None,  # A vocabulary padded for speed.
        **random,
    )[0, len(ids) :].tolist()
    return new[:-1] if new[-1] in stops else new
