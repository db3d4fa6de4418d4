"""Makes a memory estimate, usually in a child process: tracing patches torch and makes a process group."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from rayapp.data.tokenize.tokenizer import StoredTokenizer, load_pretrained
from rayapp.imports import quick_imports
from rayapp.models.child_process import call_in_child
from rayapp.models.kernels import without_hub_kernels
from rayapp.recipe import Recipe, TrainedTokenizer
from rayapp.recipe.model import NULL_TOKENIZER, OWN_ATTENTIONS
from rayapp.training.planning.estimate import Estimate
from rayapp.training.planning.target import Target


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    tokenizer: StoredTokenizer | None
    """None if none is stored yet. The recipe then gives the vocabulary size."""
    target: Target
    max_micro_batch: int | None = None
    """A limit for `micro_batch_size: auto`."""
    suggest: bool = False
    """Whether to look for overrides that fit, if the recipe does not."""


def estimate(request: Request, prefer_in_process: bool = False) -> Estimate:
    """`prefer_in_process` saves a second import of torch. It applies to a single unsharded CPU worker."""
    alone = request.target.workers == 1 and request.recipe.cluster.parallelism == "ddp"
    if prefer_in_process and alone and not request.target.card:
        return _estimate_in_process(request)
    work = functools.partial(_estimate_in_process, request)
    return call_in_child(work, "Estimating the model's memory", CUDA_VISIBLE_DEVICES="")


def require_layout(request: Request) -> None:
    """Refuses degrees of parallelism that the model cannot take. It makes no trace."""
    if request.target.layout(request.recipe).divides_model:
        call_in_child(
            functools.partial(_require_layout, request), "Reading the model's plans", CUDA_VISIBLE_DEVICES=""
        )


def _require_layout(request: Request) -> None:
    with quick_imports():
        from rayapp.training.parallel_plan import plan_for

    recipe = request.recipe
    plan_for(recipe, _config_of(recipe, request.tokenizer), request.target.layout(recipe))


def _estimate_in_process(request: Request) -> Estimate:
    with quick_imports():
        from rayapp.models import build
        from rayapp.training.planning.automatic import choose
        from rayapp.training.planning.estimator import MemoryEstimator
        from rayapp.training.planning.suggestions import suggest
    build.silence_transformers()
    recipe, target = request.recipe, request.target
    if recipe.model.attention not in (*OWN_ATTENTIONS, "sdpa", "eager"):
        # Other kernels need a GPU, and use about as much memory as torch's own.
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"attention": "auto"})})
    estimator = MemoryEstimator(_config_of(recipe, request.tokenizer))
    if recipe.cluster.parallelism == "auto":
        found = choose(estimator, recipe, target, request.max_micro_batch)
        recipe = found.choice.applied_to(recipe) if found.choice else recipe
    else:
        found = estimator.estimate(recipe, target, request.max_micro_batch)
    if request.suggest and not found.fits:
        return replace(found, suggestions=suggest(estimator, recipe, target, found))
    return found


def _config_of(recipe: Recipe, tokenizer: StoredTokenizer | None) -> Any:
    from rayapp.models.config import config_for_tokenizer

    return without_hub_kernels(config_for_tokenizer(recipe, tokenizer or _tokenizer_of_same_size(recipe)))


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
