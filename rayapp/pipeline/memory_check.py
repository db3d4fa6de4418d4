"""The driver's memory check: which workers a recipe would get, and whether the run can fit on them."""

from collections.abc import Callable
from dataclasses import replace

from rayapp.cluster import Capacity, this_machine
from rayapp.data.order.streaming import AnyOrder
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.models.metadata import stored_config
from rayapp.recipe import Recipe
from rayapp.training.cards import CARDS, card_named
from rayapp.training.planning.memory_limits import refuse_if_too_large, sizes_by_bound
from rayapp.training.planning.planner import Request, estimate, require_layout
from rayapp.training.planning.target import Target


class MemoryCheck:
    """Refuses a layout that the model cannot take, and a run that cannot fit even on the most workers that it may get."""

    def __init__(
        self, recipe: Recipe, tokenizer: StoredTokenizer, capacity: Capacity, note: Callable[[str], None]
    ) -> None:
        self._recipe, self._found, self._target = recipe, None, _target(capacity, recipe)
        request = Request(recipe, tokenizer, self._target, max_micro_batch=1, suggest=True)
        known = capacity.kind != "CPU" or capacity.memory_bytes
        if recipe.cluster.memory_check and known and not fits_without_trace(request):
            note("Tracing a step, to see whether it fits.")
            self._found = estimate(request)
        else:
            require_layout(request)

    def require_fit(self, order: AnyOrder | None = None) -> None:
        """The check is stricter with an order, which tells how long the examples are."""
        if self._found:
            refuse_if_too_large(self._recipe, self._target, self._found, order)


def fits_without_trace(request: Request) -> bool:
    """Goes by the numbers in the model's config, which take neither torch nor transformers to read."""
    model = request.recipe.model
    config = model.architecture or stored_config(str(model.pretrained))
    return sizes_by_bound(replace(request, max_micro_batch=1), config)[1]


def target_on_this_machine(recipe: Recipe) -> Target:
    """Assumes H100s if the recipe asks for GPUs and there are none here."""
    settings, capacity = recipe.cluster, this_machine(recipe.cluster)
    automatic = settings.workers == "auto"
    useful = recipe.train.max_batch_size * settings.row_workers
    workers = settings.whole_groups(min(capacity.workers, useful)) if automatic else settings.fewest_workers
    if capacity.kind == "CPU" and settings.accelerator == "gpu":
        return Target.of_gpus(workers, card_named("H100") or CARDS[0])
    if capacity.kind == "CPU":  # Several workers may be meant for as many machines like this one.
        return Target(workers, workers, capacity.memory_bytes or 0, None)
    return _target(capacity._replace(workers=workers), recipe)


def _target(capacity: Capacity, recipe: Recipe) -> Target:
    workers, on_node = capacity.workers, capacity.on_node
    if workers > 1:
        workers = recipe.cluster.whole_groups(workers)
    if capacity.kind == "CPU":
        on_node = min(workers, max(on_node, recipe.cluster.tensor_parallel))
        return Target(workers, on_node, (capacity.memory_bytes or 0) // on_node, None)
    largest = max(CARDS, key=lambda card: card.memory_bytes)
    card = capacity.card or largest._replace(name="the largest GPU that rayapp knows")
    return Target.of_gpus(workers, card, on_node)
