"""The workers that a run is sized for."""

import re
from dataclasses import dataclass

from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.training.cards import CARDS, GIB, Card, card_named

GPUS_ON_A_NODE = 8
# The allocator cannot fill its memory to the brim.
_USABLE_SHARE = 0.9
# Python and torch; or CUDA's context and NCCL's buffers.
_RUNTIME_BYTES = {"cpu": GIB, "cuda": 3 * GIB // 2}


@dataclass(frozen=True)
class Target:
    workers: int
    team: int
    """The workers among whom `hybrid` shards a copy of the model."""
    memory_bytes: int
    """Of each worker."""
    card: Card | None
    """None for CPUs."""

    @classmethod
    def of_gpus(cls, workers: int, card: Card, on_node: int = GPUS_ON_A_NODE) -> "Target":
        team = next(size for size in range(min(workers, on_node), 0, -1) if workers % size == 0)
        return cls(workers, team, card.memory_bytes, card)

    @property
    def device_type(self) -> str:
        return "cuda" if self.card else "cpu"

    def shards(self, recipe: Recipe) -> int:
        return {"ddp": 1, "fsdp": self.workers, "hybrid": self.team}[recipe.cluster.parallelism]

    def rows(self, recipe: Recipe) -> int:
        """That the busiest worker trains on in a step."""
        completions = recipe.train.grpo.group_size if recipe.train.spec.samples else 1
        return -(-recipe.train.batch_size // self.workers) * completions

    def limit_bytes(self, recipe: Recipe) -> int:
        return int(self.memory_bytes * ((self.card and recipe.cluster.gpu_memory_limit) or 1))

    def available_bytes(self, recipe: Recipe, checkpoint_bytes: int) -> int:
        """For the tensors of a step. From total memory, not free memory, so that a rerun chooses the same."""
        being_saved = 0 if self.card else checkpoint_bytes // self.workers
        room = min(self.limit_bytes(recipe), self.memory_bytes - _RUNTIME_BYTES[self.device_type])
        usable = max(0, int(_USABLE_SHARE * room))
        return usable - min(being_saved, usable // 2)  # With a larger copy, its original does not fit anyway.


def parse_gpus(text: str) -> tuple[int | None, Card]:
    """64xH100, H100, or a size for a card that is not listed: 8x96GB."""
    parts = re.fullmatch(r"(?:(\d{1,6}) ?[x×*] ?)?(.+)", text.strip(), re.IGNORECASE)
    count, name = parts.groups() if parts else (None, "")
    card = card_named(name)
    if (size := re.search(r"\b(\d{1,4}) ?Gi?B?$", name, re.IGNORECASE)) and (card or not size.start()):
        stated, card = int(size[1]) * GIB, card or Card(name, 0, None)
        if not 0.9 * stated <= card.memory_bytes <= stated:  # CUDA finds a few percent less than is sold.
            card = card._replace(name=name, memory_bytes=int(0.95 * stated))
    if not (card and card.memory_bytes) or (count and not int(count)):
        known = ", ".join(one.name.replace(" ", "-") for one in CARDS)
        raise UserError(
            f"--gpus takes a count and a card, as in 64xH100, or a card's memory, as in 8x96GB, not {text!r:.60}. "
            f"The cards are {known}."
        )
    return int(count) if count else None, card
