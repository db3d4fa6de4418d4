"""Continue a text, or answer a conversation."""

from typing import Any, NamedTuple

import numpy as np
import torch

from rayapp.data.chat.encoding import SideEncoder
from rayapp.data.chat.shapes import Dialogue
from rayapp.data.order.permutation import key_of
from rayapp.errors import UserError
from rayapp.generation.sampling import Filters, sample_groups
from rayapp.models import build
from rayapp.models.config import context_length

# For a model without a limit of its own.
_LONGEST = 1 << 22


class Sampling(NamedTuple):
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int


@torch.inference_mode()
def write_after(model: Any, encoder: SideEncoder, prompt: str | Dialogue, sampling: Sampling) -> str:
    """The new text alone. It ends at a stop token, the limit, or the end of the model's context."""
    ids, context = encoder.prompt_ids(prompt), context_length(model.config)[1] or _LONGEST
    if len(ids) >= context:
        raise UserError(f"The prompt has {len(ids):,} tokens, and the model's context is {context:,}.")
    build.require_embedded(model, max(ids), encoder.reference.decode)
    limit, temperature, top_p, seed = sampling
    stops = build.stop_ids(model, encoder.tokenizer.stop_ids)
    draws = np.random.default_rng(key_of(seed, "generate")).random((1, min(limit, context - len(ids))))
    filters = Filters(encoder.tokenizer.vocab_size, top_p=top_p)
    ((written,),) = sample_groups(model, [np.array(ids)], [draws], stops, temperature, filters=filters)
    new = written[: len(written) - (written[-1] in stops)].tolist()
    return (
        encoder.decode_continuation(ids, new) if isinstance(prompt, str) else encoder.decode_reply(new, True)
    )
