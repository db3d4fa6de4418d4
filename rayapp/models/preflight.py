"""Checks a recipe's model and stores its tokenizer, within seconds.

transformers imports torch whenever it can, which takes longer than all the rest. So unless it is
imported already, the work is done in a child process that hides torch.
"""

import gc
import json
import os
import subprocess
import sys
from dataclasses import asdict

from rayapp.data.tokenize.tokenizer import StoredTokenizer, load_pretrained, store_pretrained
from rayapp.errors import UserError, brief
from rayapp.models.metadata import require_weights
from rayapp.recipe import Recipe, TrainedTokenizer, load_recipe


def preflight(recipe: Recipe, tokens_folder: str, needs_weights: bool = True) -> StoredTokenizer | None:
    """Returns the stored tokenizer, or None if it is still to be trained."""
    return _unwrap(preflight_all([recipe], tokens_folder, "all" if needs_weights else "config"))


def preflight_tokenizer(name: str, trust_remote_code: bool, tokens_folder: str) -> StoredTokenizer:
    """Stores the tokenizer of a folder or hub name, which need not hold a model."""
    model = {"pretrained": name, "trust_remote_code": trust_remote_code}
    recipe = load_recipe({"model": model, "data": {"sources": {"none": "none"}}})
    tokenizer = _unwrap(preflight_all([recipe], tokens_folder, "tokenizer"))
    assert tokenizer
    return tokenizer


def _unwrap(results: list[StoredTokenizer | str | None]) -> StoredTokenizer | None:
    if isinstance(results[0], str):
        raise UserError(results[0])
    return results[0]


def preflight_all(
    recipes: list[Recipe], tokens_folder: str, scope: str = "all"
) -> list[StoredTokenizer | str | None]:
    """Returns each recipe's tokenizer, or its error message. `scope` is `all`, `config` or `tokenizer`."""
    if "transformers" in sys.modules or any(recipe.model.trust_remote_code for recipe in recipes):
        return [_try_check(recipe, tokens_folder, scope) for recipe in recipes]
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, tokens_folder, scope],
        input="\n".join(recipe.model_dump_json() for recipe in recipes).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    if child.returncode:
        raise RuntimeError(f"Checking the model failed:\n{child.stderr.decode(errors='replace')}")
    results = json.loads(child.stdout.splitlines()[-1])
    return [StoredTokenizer.from_json(one) if isinstance(one, dict) else one for one in results]


def _try_check(recipe: Recipe, tokens_folder: str, scope: str) -> StoredTokenizer | str | None:
    try:
        if scope == "tokenizer":
            return store_pretrained(str(recipe.tokenizer), recipe.model.trust_remote_code, tokens_folder)
        return _check(recipe, tokens_folder, needs_weights=scope == "all")
    except UserError as error:
        return str(error)
    except OSError as error:
        return f"Cannot use the storage: {brief(error)}."


def _check(recipe: Recipe, tokens_folder: str, needs_weights: bool) -> StoredTokenizer | None:
    from rayapp.models.config import load_config, load_reward_config, needed_embeddings, require_vocab_fits

    config = load_config(recipe)
    if needs_weights and (origin := recipe.model.pretrained or recipe.model.initial_weights):
        require_weights(origin)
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


def _child_main() -> None:
    gc.disable()
    sys.modules["torch"] = None  # type: ignore[assignment]
    results = [_try_check(Recipe.model_validate_json(line), *sys.argv[1:]) for line in sys.stdin.buffer]
    print(f"\n{json.dumps(results, default=asdict)}", flush=True)
    os._exit(0)  # Unloading transformers takes a good part of a second.


if __name__ == "__main__":
    _child_main()
