"""Answers a request for an estimate. As a program, it reads the request and writes the answer."""

import os
import pickle
import sys
from dataclasses import replace

from rayapp.data.tokenize.tokenizer import StoredTokenizer, load_pretrained
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.recipe import Recipe, TrainedTokenizer
from rayapp.recipe.schema import NULL_TOKENIZER, OWN_ATTENTIONS
from rayapp.training.planning.estimate import Estimate, Request


def answer(request: Request) -> Estimate:
    with quick_imports():
        from rayapp.models import build
        from rayapp.models.config import fitted_config
        from rayapp.models.kernels import without_hub_kernels
        from rayapp.training.planning.sizing import Sizing
        from rayapp.training.planning.suggestions import suggest
    build.silence_transformers()
    recipe, target = _with_traceable_attention(request.recipe), request.target
    config = fitted_config(recipe, request.tokenizer or _tokenizer_of_same_size(recipe))
    sizing = Sizing(without_hub_kernels(config))
    found = sizing.estimate(recipe, target, request.max_micro_batch)
    return (
        replace(found, suggestions=suggest(sizing, recipe, target, found))
        if request.suggest and not found.fits
        else found
    )


def _with_traceable_attention(recipe: Recipe) -> Recipe:
    """Other kernels need a GPU, and keep about as much as torch's own."""
    if recipe.model.attention in (*OWN_ATTENTIONS, "sdpa", "eager"):
        return recipe
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"attention": "auto"})})


def _tokenizer_of_same_size(recipe: Recipe) -> StoredTokenizer:
    from rayapp.models.config import has_own_vocab_size

    name = recipe.tokenizer
    if has_own_vocab_size(recipe.model):
        size = 1
    elif isinstance(name, TrainedTokenizer):
        size = name.train.vocab_size
    elif str(name).startswith(NULL_TOKENIZER):
        size = int(str(name).removeprefix(NULL_TOKENIZER)) + 1
    else:
        size = max(load_pretrained(str(name), recipe.model.trust_remote_code).get_vocab().values()) + 1
    return StoredTokenizer("", "", size, prefix_ids=(), end_id=0, bos_id=None, standalone=True)


def _answer_parent() -> None:
    to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print.
    try:
        pickle.dump(answer(pickle.load(sys.stdin.buffer)), to_parent)
    except UserError as error:
        pickle.dump(error, to_parent)
    to_parent.flush()
    os._exit(0)  # Unloading torch takes a second.


if __name__ == "__main__":
    _answer_parent()
