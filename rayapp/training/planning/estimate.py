"""What a run needs of each worker. Needs no torch: the trace runs in a process of its own."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field

from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.training.planning.target import Target

LASTING_PARTS = ("weights", "gradients", "optimizer state")


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    tokenizer: StoredTokenizer | None
    """None if it has not been stored. The recipe then gives the vocabulary's size."""
    target: Target
    max_micro_batch: int | None = None
    """In an automatic micro-batch."""
    suggest: bool = False


@dataclass(frozen=True)
class Estimate:
    parameters: int
    trained_parameters: int
    checkpoint_bytes: int
    flops_per_token: float
    precision: str
    micro_batch_size: int
    parts: dict[str, int]
    """Bytes of tensors, at their peak."""
    available_bytes: int
    untraceable: str | None = None
    """Why, if so. The activations are then a generous guess."""
    suggestions: list[list[str]] = field(default_factory=list)

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.available_bytes

    @property
    def lasting_bytes(self) -> int:
        return sum(self.parts.get(part, 0) for part in LASTING_PARTS)


def estimate(request: Request, in_process: bool = False) -> Estimate:
    """`in_process` saves a second import of torch, and is heeded if the trace makes no process group."""
    alone = request.target.workers == 1 and request.recipe.cluster.parallelism == "ddp"
    if in_process and alone and not request.target.card:
        from rayapp.training.planning.answering import answer

        return answer(request)
    child = subprocess.run(
        [sys.executable, "-P", "-m", "rayapp.training.planning.answering"],
        input=pickle.dumps(request),
        capture_output=True,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "CUDA_VISIBLE_DEVICES": ""},
    )
    if child.returncode:
        raise RuntimeError(f"Sizing the model failed:\n{child.stderr.decode(errors='replace')}")
    answer = pickle.loads(child.stdout)
    if isinstance(answer, UserError):
        raise answer
    return answer
