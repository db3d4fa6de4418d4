"""The hardware that a memory estimate is for."""

import re
from dataclasses import dataclass

from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.training.cards import CARDS, GIB, Card, card_named
from rayapp.training.layout import ParallelLayout

GPUS_PER_NODE = 8
# Fragmentation keeps the allocator from using all memory.
_USABLE_SHARE = 0.9
# Memory outside tensors: Python and torch on a CPU, and CUDA's context and NCCL's buffers on a GPU.
_RUNTIME_BYTES = {"cpu": GIB, "cuda": 3 * GIB // 2}


@dataclass(frozen=True)
class Target:
    workers: int
    hybrid_shards: int
    """The most neighbouring workers that always share a node. `hybrid` shards one copy of the model over them."""
    memory_bytes: int
    """One worker's memory."""
    card: Card | None
    """None for CPUs."""

    @classmethod
    def of_gpus(cls, workers: int, card: Card, on_node: int = GPUS_PER_NODE) -> "Target":
        shards = next(size for size in range(min(workers, on_node), 0, -1) if workers % size == 0)
        return cls(workers, shards, card.memory_bytes, card)

    def __str__(self) -> str:
        kind = f"x {self.card.name}" if self.card else "CPU worker" + "s" * (self.workers > 1)
        return f"{self.workers:,} {kind}"

    @property
    def device_type(self) -> str:
        return "cuda" if self.card else "cpu"

    def layout(self, recipe: Recipe) -> ParallelLayout:
        return ParallelLayout.of(recipe.cluster, self.workers, self.hybrid_shards)

    def shards(self, recipe: Recipe) -> int:
        return self.layout(recipe).shards or 1

    def rows(self, recipe: Recipe) -> int:
        """The rows that the busiest worker trains on in a step."""
        completions = recipe.train.grpo.group_size if recipe.train.spec.samples else 1
        return -(-recipe.train.max_batch_size // self.layout(recipe).data) * completions

    def limit_bytes(self, recipe: Recipe) -> int:
        return int(self.memory_bytes * ((self.card and recipe.cluster.gpu_memory_limit) or 1))

    def available_bytes(self, recipe: Recipe, checkpoint_bytes: int) -> int:
        """The memory for a step's tensors. It ignores what is in use, so that a rerun chooses the same."""
        being_saved = 0 if self.card else checkpoint_bytes // self.workers
        room = min(self.limit_bytes(recipe), self.memory_bytes - _RUNTIME_BYTES[self.device_type])
        usable = max(0, int(_USABLE_SHARE * room))
        # A copy that is larger still belongs to a model that does not fit anyway.
        return usable - min(being_saved, usable // 2)


def parse_gpus(text: str) -> tuple[int | None, Card]:
    """Parses `64xH100`, `H100`, or `8x96GB` for a card that is not listed."""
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
