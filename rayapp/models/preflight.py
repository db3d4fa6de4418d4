"""Checks a recipe's model and stores its tokenizer, within seconds.

transformers imports torch whenever it can, which takes longer than all the rest. So unless it is
imported already, the work is done in a child process that hides torch.
"""

import functools
import gc
import sys

from rayapp.data.tokenize.tokenizer import StoredTokenizer, load_pretrained, store_pretrained
from rayapp.errors import UserError, brief
from rayapp.imports import quick_imports
from rayapp.models.child_process import call_in_child
from rayapp.models.metadata import require_weights
from rayapp.recipe import Model, Recipe, TrainedTokenizer, load_recipe

Outcome = StoredTokenizer | str | None
"""A recipe's tokenizer, or its error message."""


def preflight(recipe: Recipe, tokens_folder: str, needs_weights: bool = True) -> StoredTokenizer | None:
    """Returns the stored tokenizer, or None if it is still to be trained."""
    return _unwrap(preflight_all([recipe], tokens_folder, "all" if needs_weights else "config"))


def preflight_branch(recipe: Recipe, parent: Model) -> None:
    """Checks that a branch with another config can take its parent's weights."""
    with quick_imports():
        from rayapp.models.config import load_config
        from rayapp.models.same_weights import require_same_weights
    load_config(recipe)
    before = recipe.model.model_copy(update={"architecture": parent.architecture, "config": parent.config})
    require_same_weights(before, recipe.model)


def preflight_tokenizer(name: str, trust_remote_code: bool, tokens_folder: str) -> StoredTokenizer:
    """Stores the tokenizer of a folder or hub name, which need not hold a model."""
    model = {"pretrained": name, "trust_remote_code": trust_remote_code}
    recipe = load_recipe({"model": model, "data": {"sources": {"none": "none"}}})
    tokenizer = _unwrap(preflight_all([recipe], tokens_folder, "tokenizer"))
    assert tokenizer
    return tokenizer


def _unwrap(results: list[Outcome]) -> StoredTokenizer | None:
    if isinstance(results[0], str):
        raise UserError(results[0])
    return results[0]


def preflight_all(recipes: list[Recipe], tokens_folder: str, scope: str = "all") -> list[Outcome]:
    """`scope` is `all`, `config` to leave out the weights, or `tokenizer` to leave out the model."""
    needs_torch = any(recipe.model.trust_remote_code or recipe.model.config for recipe in recipes)
    if "transformers" in sys.modules or needs_torch:
        return [_try_check(recipe, tokens_folder, scope) for recipe in recipes]
    checks = functools.partial(_check_without_torch, recipes, tokens_folder, scope)
    return call_in_child(checks, "Checking the model")


def _check_without_torch(recipes: list[Recipe], tokens_folder: str, scope: str) -> list[Outcome]:
    gc.disable()
    sys.modules["torch"] = None  # type: ignore[assignment]
    return [_try_check(recipe, tokens_folder, scope) for recipe in recipes]


def _try_check(recipe: Recipe, tokens_folder: str, scope: str) -> Outcome:
    try:
        if scope == "tokenizer":
            return store_pretrained(str(recipe.tokenizer), recipe.model.trust_remote_code, tokens_folder)
        return _check(recipe, tokens_folder, needs_weights=scope == "all")
    except UserError as error:
        return str(error)
    except OSError as error:
        return f"Cannot use the storage: {brief(error)}."


def _check(recipe: Recipe, tokens_folder: str, needs_weights: bool) -> StoredTokenizer | None:
    from rayapp.models.config import (
        load_config,
        load_reward_config,
        load_teacher_config,
        needed_embeddings,
        require_vocab_fits,
    )

    config = load_config(recipe)
    if recipe.model.config:
        from rayapp.models.same_weights import require_same_weights

        require_same_weights(recipe.model.model_copy(update={"config": {}}), recipe.model)
    if needs_weights and (origin := recipe.model.pretrained or recipe.model.initial_weights):
        require_weights(origin)
    if recipe.train.teacher:
        load_teacher_config(recipe)
        if needs_weights:
            require_weights(recipe.train.teacher)
    for name in recipe.train.reward_models:
        load_reward_config(name, recipe.model.trust_remote_code)
        if needs_weights:
            require_weights(name)
    if isinstance(recipe.tokenizer, TrainedTokenizer):
        require_vocab_fits(config, recipe.model, recipe.tokenizer.train.vocab_size)
        return None
    assert recipe.tokenizer
    tokenizer = store_pretrained(recipe.tokenizer, recipe.model.trust_remote_code, tokens_folder)
    size = tokenizer.vocab_size
    if recipe.model.pretrained and size > config.get_text_config().vocab_size and not tokenizer.decimal:
        size = needed_embeddings(load_pretrained(recipe.tokenizer, recipe.model.trust_remote_code))
    require_vocab_fits(config, recipe.model, size)
    return tokenizer
