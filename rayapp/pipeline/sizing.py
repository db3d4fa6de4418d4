"""On the driver: the workers that a recipe would get, and whether its run has any hope on them."""

from collections.abc import Callable

from rayapp.cluster import Capacity, this_machine
from rayapp.data.order.factory import AnyOrder
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.models.access import stored_config
from rayapp.recipe import Recipe
from rayapp.training.cards import CARDS, card_named
from rayapp.training.planning.estimate import Request, estimate
from rayapp.training.planning.rough import RoughSize, micro_batch_sizes, surely_fits
from rayapp.training.planning.target import Target
from rayapp.training.planning.verdicts import refuse_if_hopeless, row_fill


def target_on_this_machine(recipe: Recipe) -> Target:
    """H100s, if the recipe asks for GPUs and there are none here."""
    settings, capacity = recipe.cluster, this_machine(recipe.cluster)
    workers = (
        min(capacity.workers, recipe.train.batch_size)
        if settings.workers == "auto"
        else settings.fewest_workers
    )
    if capacity.kind == "CPU" and settings.accelerator == "gpu":
        return Target.of_gpus(workers, card_named("H100") or CARDS[0])
    if capacity.kind == "CPU":  # Several workers may be meant for as many machines like this one.
        return Target(workers, workers, capacity.memory_bytes or 0, None)
    return _target(capacity._replace(workers=workers))


def surely_small(request: Request) -> bool:
    """By the numbers in its config, which take neither torch nor transformers to read."""
    recipe, target = request.recipe, request.target
    config = recipe.model.architecture or stored_config(str(recipe.model.pretrained))
    size = RoughSize.of(config, request.tokenizer.vocab_size if request.tokenizer else 0)
    return surely_fits(recipe, target, size, micro_batch_sizes(recipe, target, size, None)[0])


class MemoryCheck:
    """Refuses a run that cannot fit even the most workers that it may get."""

    def __init__(
        self, recipe: Recipe, tokenizer: StoredTokenizer, capacity: Capacity, note: Callable[[str], None]
    ) -> None:
        self._recipe, self._found = recipe, None
        if not recipe.cluster.memory_check or (capacity.kind == "CPU" and not capacity.memory_bytes):
            return
        self._target = _target(capacity)
        request = Request(recipe, tokenizer, self._target, max_micro_batch=1, suggest=True)
        if not surely_small(request):
            note("Tracing a step, to see whether it fits.")
            self._found = estimate(request)

    def require_hope(self, order: AnyOrder | None = None) -> None:
        """With the order, it also knows how long the examples are."""
        if self._found:
            refuse_if_hopeless(self._recipe, self._target, self._found, row_fill(self._recipe, order))


def _target(capacity: Capacity) -> Target:
    if capacity.kind == "CPU":
        return Target(
            capacity.workers, capacity.on_node, (capacity.memory_bytes or 0) // capacity.on_node, None
        )
    largest = max(CARDS, key=lambda card: card.memory_bytes)
    card = capacity.card or largest._replace(name="the largest GPU that rayapp knows")
    return Target.of_gpus(capacity.workers, card, capacity.on_node)
