"""Objectives whose loss is a function of log-probabilities: DPO, SimPO, ORPO and users' own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rayapp.data.order.example_batches import ExampleBatch
from rayapp.data.shards.corpus import Rows
from rayapp.errors import UserError, brief
from rayapp.objectives.base import PAIR_METRICS, MetricAccumulator, MicroBatching, StepPlan
from rayapp.objectives.language import LanguageObjective
from rayapp.objectives.log_probs import Pairs, Tokens
from rayapp.objectives.reference import ScoreCache, Scorer
from rayapp.objectives.sequences import SequenceObjective, unpacked
from rayapp.recipe import Recipe
from rayapp.recipe.functions import load_function, raised_where
from rayapp.recipe.objectives import load_objective

Loss = Callable[[Pairs | Tokens], Sequence[Tensor]]


def create_objective(model: Any, dtype: torch.dtype, recipe: Recipe) -> LanguageObjective:
    spec = load_objective(name := recipe.train.objective)
    loss: Any = load_function(spec.loss, "objective") if isinstance(spec.loss, str) else spec.loss
    settings = spec.settings.model_validate(recipe.train.loss_settings)
    if isinstance(loss, type):
        return loss(model, dtype, settings)
    kind = TokenObjective if spec.takes_conversations else PairObjective
    return kind(model, dtype, _checked(name, loss, settings, recipe.train.has_reference))


class PairObjective(SequenceObjective):
    """The step's loss is the mean over its pairs."""

    def __init__(self, model: Any, dtype: torch.dtype, loss: Loss) -> None:
        super().__init__(model, dtype)
        self._loss, self.metrics = loss, MetricAccumulator(PAIR_METRICS)
        self._cache: ScoreCache | None = None

    def use_reference(self, reference: Scorer, sources: dict[str, Rows]) -> None:
        self._cache = ScoreCache(reference, sources, sides=2)
        self.extra_state |= self._cache.tensors

    def plan(self, batch: ExampleBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        rows = self._cache.attach(batch.rows, micro_batching) if self._cache else batch.rows
        return StepPlan(self.parts(batch.first_row, rows, micro_batching), len(rows), batch.tokens)

    def forward(self, part: ExampleBatch) -> Tensor:
        lengths = self.tensor([one.trained.sum() for one in part.sequences])
        reference = self.tensor([row.metadata.get("reference", (0, 0)) for row in part.rows]).flatten()
        sides = (
            one[side::2] for one in (self.log_probs(part.sequences), lengths, reference) for side in (0, 1)
        )
        loss, *rewards = self._loss(pairs := Pairs(*sides))
        log_ratios = pairs.chosen - pairs.reference_chosen, pairs.rejected - pairs.reference_rejected
        chosen, rejected = rewards or log_ratios
        self.metrics.add(accuracy=chosen > rejected, chosen_reward=chosen, rejected_reward=rejected)
        self._add_row_losses(part, loss)
        return loss.sum()


class TokenObjective(SequenceObjective):
    """The step's loss is the mean over its trained tokens."""

    def __init__(self, model: Any, dtype: torch.dtype, loss: Loss) -> None:
        super().__init__(model, dtype)
        self._loss, self.metrics = loss, MetricAccumulator(["cross_entropy"])

    def plan(self, batch: ExampleBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        rows = unpacked(batch.rows)
        if self.reference:
            rows = self.reference.attach_token_log_probs(rows, micro_batching)
        trained = sum(int(sequence.trained.sum()) for sequence in batch.sequences)
        return StepPlan(self.parts(batch.first_row, rows, micro_batching), trained, batch.tokens)

    def forward(self, part: ExampleBatch) -> Tensor:
        log_probs = self.token_log_probs(part.sequences)
        self.metrics.add(cross_entropy=-log_probs)
        scored = [row.metadata["reference"] for row in part.rows] if self.reference else []
        (loss,) = self._loss(Tokens(log_probs, torch.cat(scored) if scored else torch.zeros_like(log_probs)))
        self._add_token_losses(part, loss)
        return loss.sum()


def _checked(name: str, function: Callable[..., Any], settings: Any, has_reference: bool) -> Loss:
    def loss(given: Pairs | Tokens) -> Sequence[Tensor]:
        # Copies, since the metrics need the values that the function may change in place.
        fields: dict[str, Any] = {
            key: tensor.clone() if has_reference or not key.startswith("reference") else None
            for key, tensor in given._asdict().items()
        }
        try:
            result = function(type(given)(**fields), settings)
        except (Exception, SystemExit) as error:
            fake = type(given[0]) is not Tensor  # Errors of fake tensors or of the device are not the user's.
            if fake or isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            advice = f" Its first argument has {', '.join(fields)}." * isinstance(error, AttributeError)
            if "NoneType" in str(error) and not has_reference:
                advice = " To get the reference's log-probabilities, add reference=True to @rayapp.objective."
            cause = f"{raised_where(error)}: {brief(error).rstrip('.')}"
            raise UserError(f"The objective {name} raised {cause}.{advice}") from None
        unit, counts = ("pair", (1, 3)) if isinstance(given, Pairs) else ("token", (1,))
        parts = result if isinstance(result, tuple) else (result,)
        if len(parts) not in counts or any(getattr(one, "shape", None) != given[0].shape for one in parts):
            found = ", ".join(
                str(list(one.shape)) if isinstance(one, Tensor) else type(one).__name__ for one in parts
            )
            rewards = ", or a tuple of that, the chosen rewards and the rejected rewards" * (unit == "pair")
            raise UserError(
                f"The objective {name} should return a tensor of shape {list(given[0].shape)}, with one loss for each "
                f"{unit}{rewards}. It returned: {found}. rayapp takes the mean itself."
            )
        if given[0].requires_grad and not parts[0].requires_grad:
            raise UserError(
                f"The loss of the objective {name} has no gradient. Compute it with torch, undetached."
            )
        return parts

    return loss
