"""Continue a text."""

from typing import Any

import torch

from rayapp.errors import UserError
from rayapp.models.config import context_length


def continue_text(
    model: Any, tokenizer: Any, prompt: str, max_new_tokens: int, temperature: float, top_p: float, seed: int
) -> str:
    """The new text alone. It ends at the end-of-text token, the limit, or the end of the model's context."""
    end_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    ids = tokenizer.encode(prompt, split_special_tokens=True)
    if ids[-1:] == [end_id]:
        ids.pop()
    ids = ids or [end_id]  # In training, that is what a document follows.
    _, context = context_length(model.config)
    if context and len(ids) >= context:
        raise UserError(f"The prompt has {len(ids):,} tokens, and the model's context is {context:,}.")
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    known, rows = max(tokenizer.get_vocab().values()) + 1, model.config.get_text_config().vocab_size
    inputs = torch.tensor([ids], device=model.device)
    torch.manual_seed(seed)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=min(max_new_tokens, context - len(ids)) if context else max_new_tokens,
        do_sample=bool(sampling),
        pad_token_id=end_id,
        suppress_tokens=list(range(known, rows)) or None,  # A vocabulary padded for speed.
        **sampling,
    )[0].tolist()
    # Decoded together, since a token's leading space depends on what precedes it.
    whole, start = (tokenizer.decode(part, skip_special_tokens=True) for part in (output, ids))
    return whole[len(start) :]
