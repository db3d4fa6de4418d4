"""The base of every language-model objective: checks the model and runs it. N: trained positions, M: those of this worker."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.data.order.batches import BatchReader
from rayapp.data.shards.corpus import Rows
from rayapp.errors import UserError, brief
from rayapp.models.positions import ScaledRotary, max_shared_row_length
from rayapp.objectives import attention, model_checks
from rayapp.objectives.balancing import Balancer
from rayapp.objectives.base import Collectives, MetricAccumulator, Objective, StepPlan
from rayapp.objectives.head import FusedHead, unfused_loss
from rayapp.objectives.packing import Inputs, SharedTokens
from rayapp.objectives.row_split import RowSplit
from rayapp.recipe import Recipe
from rayapp.recipe.data import Resets

Join = Callable[[Tensor], Tensor]


class LanguageObjective(Objective):
    def __init__(self, model: Any, dtype: torch.dtype = torch.float32, settings: Any = None) -> None:
        super().__init__(model)
        self._dtype, self._settings, self._rotary = dtype, settings, ScaledRotary(model)
        self.head: FusedHead | None = None
        self.balancer: Balancer | None = None
        self.reference: Any = None
        self._z_weight = 0.0
        self.split = RowSplit()
        self.segmented = False
        """Whether packed rows are attended to by segments, and not under a mask."""
        self.varlen = False
        """Whether segments use torch's variable-length kernel."""
        self.unbatched = False
        """Whether each sequence gets a forward pass of its own, without padding."""

    def prepare(self, recipe: Recipe, reader: BatchReader) -> None:
        """Loads what the objective needs besides the model. Memory estimation skips this."""

    def use_reference(self, reference: Any, sources: dict[str, Rows]) -> None:
        """Takes the reference model's `Scorer`, if the objective's spec asks for one."""
        self.reference = reference

    def use_teacher(self, teacher: Any) -> None:
        """Takes the `Teacher`, if the objective's spec asks for one."""
        raise NotImplementedError

    def use_z_loss(self, weight: float) -> None:
        """For an objective that predicts tokens. It changes the gradients, and not the loss that is returned."""
        self._z_weight, self.metrics = weight, MetricAccumulator([*self.METRICS, "z_loss"])

    @property
    def network(self) -> Any:
        """The part of the model that has an output for each token."""
        return self.model

    @property
    def max_packed_length(self) -> int:
        """The widest row that several sequences may share. A longer sequence must begin a row."""
        return max_shared_row_length(self.model.config, masked=not self.segmented)

    def check_model(
        self, resets: Resets = Resets(), segments: bool = True, needs_autocast: bool = False
    ) -> None:
        """Refuses a model that cannot be trained this way, and fuses its head if possible.

        Call it once the model is on its devices. With `segments`, packed rows are attended to by segments if
        the model allows it. The checks run in float32 unless the model `needs_autocast`.
        """
        half_precision = needs_autocast or any(weight.dtype != torch.float32 for weight in self.parameters())
        with self.autocast() if half_precision else nullcontext():
            self.infer(lambda: self._check_model(resets, segments))

    def before_forward(self, work: StepPlan, workers: Collectives) -> None:
        if self.balancer:
            self.balancer.begin_step(*workers.sum([work.terms, sum(part.tokens for part in work.parts)]))

    def after_update(self, workers: Collectives) -> dict[str, float]:
        return self.balancer.end_step(workers) if self.balancer else {}

    def autocast(self, cache: bool = False) -> AbstractContextManager[Any]:
        """`cache` keeps each cast weight until the context ends, which pays only if it is used many times."""
        enabled = self._dtype != torch.float32
        return torch.autocast(self.model.device.type, self._dtype, enabled=enabled, cache_enabled=cache)

    def _check_model(self, resets: Resets, segments: bool) -> None:
        name = type(self.model).__name__
        try:
            causal = model_checks.is_causal(self.network)
            if self._dtype != torch.float32:
                with self.autocast():
                    model_checks.run_on_a_few_tokens(self.network)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            divided = " and cluster.tensor_parallel" * (self.split.tensor.size > 1)
            raise UserError(
                f"model: {name} does not run with these settings{divided}: {brief(error)}"
            ) from None
        if not causal:
            raise UserError(f"model: {name} sees later tokens, so it cannot learn to predict them.")
        self.head = model_checks.find_fused_head(self.model)
        self._check_packing(resets, segments)
        if self.split.context.size > 1 and not self._spans_agree(resets):
            raise UserError(
                f"cluster.context_parallel: {name} gives other results when a row is divided among workers. It can be only 1."
            )

    def _spans_agree(self, resets: Resets) -> bool:
        """Spans are attended to by segments, whether or not the rows are packed."""
        switched = self.segmented or (not resets.attention and self._try_segments(restarting=True))
        return switched and not self.unbatched and model_checks.spans_agree(self.network, self.split)

    def _check_packing(self, resets: Resets, segments: bool) -> None:
        self.segmented = segments and resets.attention and self._try_segments(resets.positions)
        if not (self.segmented or model_checks.supports_resets(self.network, resets)):
            name = type(self.model).__name__
            if not resets.attention:
                raise UserError(f"data.reset_position_ids: {name} makes no use of position ids.")
            key = "isolate_documents" if resets.positions else "reset_attention_mask"
            raise UserError(f"data.{key}: in {name}, documents in a row cannot be kept apart.")

    def _try_segments(self, restarting: bool) -> bool:
        return attention.use_segments(
            self.model, lambda: model_checks.segments_isolate(self.network, restarting)
        )

    def _next_token_loss(
        self, inputs: Inputs, trained: np.ndarray, targets: np.ndarray | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed cross-entropy, and each token's without a gradient.

        `trained` counts through all rows. `targets` default to the inputs there.
        """
        output, values_M_, targets_M, join = self._before_targets(inputs, trained, targets)
        z_weight = self._z_weight if self.training else 0.0
        if self.head is None:
            loss, losses_M, z_losses_M = unfused_loss(values_M_, targets_M, z_weight)
        else:
            loss, losses_M, z_losses_M = self.head.loss(values_M_, targets_M, self._dtype, z_weight)
        if z_weight:
            self.metrics.add(z_loss=join(z_losses_M))
        # transformers' own balancing loss, if the config asks for it and ours is off.
        if self.training and isinstance(balance := getattr(output, "aux_loss", None), Tensor):
            weight = getattr(self.model, "router_aux_loss_coef", 0.0)
            loss, losses_M = loss + weight * len(targets_M) * balance, losses_M + weight * balance.detach()
        return self.split.total(loss), join(losses_M)

    def _add_by_source(self, losses_N: Tensor, sources: Sequence[str], counts: Iterable[int]) -> None:
        if self.training:
            self.source_losses.add(losses_N, sources, counts)

    def _log_probs(
        self, inputs: Inputs, trained: np.ndarray, temperature: float, targets: np.ndarray | None = None
    ) -> Tensor:
        _, values_M_, targets_M, join = self._before_targets(inputs, trained, targets)
        if self.head is None:
            return join(
                -torch.nn.functional.cross_entropy(values_M_ / temperature, targets_M, reduction="none")
            )
        return join(self.head.log_probs(values_M_, targets_M, self._dtype, temperature))

    def _own_positions(self, inputs: Inputs, places_N: np.ndarray) -> tuple[np.ndarray, Tensor, Join]:
        """Which of the places this worker takes, where they lie in its output, and how to join all workers' values."""
        taken_M, places_M = self.split.own_positions(places_N, inputs.ids_BT.shape[1])

        def join(values_M: Tensor) -> Tensor:
            if self.split.members.size == 1:
                return values_M
            return self.split.total(
                values_M.new_zeros(len(places_N)).index_copy(0, self._on_device(taken_M), values_M)
            )

        return taken_M, self._on_device(places_M), join

    def _before_targets(
        self, inputs: Inputs, trained: np.ndarray, targets: np.ndarray | None = None
    ) -> tuple[Any, Tensor, Tensor, Join]:
        """Returns the model's output, the hidden states or logits before this worker's tokens, and those tokens."""
        taken_M, before_M, join = self._own_positions(inputs, trained - 1)
        targets_M = self._on_device((inputs.ids_BT.ravel()[trained] if targets is None else targets)[taken_M])
        if self.head is None:
            output = self._run(inputs)
            return output, output.logits.flatten(0, 1).index_select(0, before_M).float(), targets_M, join
        captured = []

        def capture(_: Any, arguments: tuple[Tensor]) -> Tensor:
            captured.append(arguments[0])
            return arguments[0][:1, :1].detach()

        # Runs the model's own forward pass, but gives its head only a single position.
        with self.head.layer.register_forward_pre_hook(capture):
            output = self._run(inputs)
        return output, captured[0].flatten(0, 1).index_select(0, before_M), targets_M, join

    def _run(self, inputs: Inputs) -> Any:
        inputs = self.split.own_inputs(inputs)
        options = {
            key: self._on_device(one) if isinstance(one, np.ndarray) else one
            for key, one in inputs.options.items()
        }
        if self.balancer and self.training:
            # Tensor workers route the same tokens, so one of them counts.
            real_N = inputs.real_BT.ravel()[: 1 if self.unbatched else None] & (self.split.tensor.rank == 0)
            # A single flag broadcasts, so it also fits when activation checkpointing reruns another length.
            options |= self.balancer.begin_micro_batch(self._on_device(real_N))
        shared = inputs.shared and SharedTokens(*map(self._on_device, inputs.shared))
        with (
            self.autocast(),
            attention.packed(inputs.segments, self.varlen, self.split.context, shared),
            self._rotary.of(inputs.lengths_BT),
        ):
            # With a cache, transformers ignores where positions restart.
            return self.network(input_ids=self._on_device(inputs.ids_BT), **options, use_cache=False)

    def _on_device(self, array: np.ndarray) -> Tensor:
        tensor, device = torch.from_numpy(array.astype(np.int64)), self.model.device
        # From memory that is not pinned, the host would wait for the GPU to catch up.
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
