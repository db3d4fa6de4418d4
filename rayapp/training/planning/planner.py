"""Makes a memory estimate, usually in a child process: tracing patches torch and makes a process group."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace

from rayapp.data.tokenize.tokenizer import StoredTokenizer, load_pretrained
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.recipe import Recipe, TrainedTokenizer
from rayapp.recipe.schema import NULL_TOKENIZER, OWN_ATTENTIONS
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
    in_process = prefer_in_process and alone and not request.target.card
    return _estimate_in_process(request) if in_process else _estimate_in_child(request)


def _estimate_in_child(request: Request) -> Estimate:
    variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "CUDA_VISIBLE_DEVICES": ""}
    command, question = [sys.executable, "-P", "-m", __name__], pickle.dumps(request)
    child = subprocess.run(command, input=question, capture_output=True, env=os.environ | variables)
    if child.returncode:
        raise RuntimeError(f"Estimating the model's memory failed:\n{child.stderr.decode(errors='replace')}")
    if isinstance(answer := pickle.loads(child.stdout), UserError):
        raise answer
    return answer


def _estimate_in_process(request: Request) -> Estimate:
    with quick_imports():
        from rayapp.models import build
        from rayapp.models.config import config_for_tokenizer
        from rayapp.models.kernels import without_hub_kernels
        from rayapp.training.planning.estimator import MemoryEstimator
        from rayapp.training.planning.suggestions import suggest
    build.silence_transformers()
    recipe, target = request.recipe, request.target
    if recipe.model.attention not in (*OWN_ATTENTIONS, "sdpa", "eager"):
        # Other kernels need a GPU, and use about as much memory as torch's own.
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"attention": "auto"})})
    config = config_for_tokenizer(recipe, request.tokenizer or _tokenizer_of_same_size(recipe))
    estimator = MemoryEstimator(without_hub_kernels(config))
    found = estimator.estimate(recipe, target, request.max_micro_batch)
    if request.suggest and not found.fits:
        return replace(found, suggestions=suggest(estimator, recipe, target, found))
    return found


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


if __name__ == "__main__":
    to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not get into the answer.
    try:
        pickle.dump(_estimate_in_process(pickle.load(sys.stdin.buffer)), to_parent)
    except UserError as error:
        pickle.dump(error, to_parent)
    to_parent.flush()
    os._exit(0)  # Unloading torch takes a second.
