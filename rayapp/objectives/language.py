"""How the objectives of language models examine and run their model. N: trained positions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rayapp.data.order.batches import BatchReader
from rayapp.data.shards.corpus import Rows
from rayapp.errors import UserError, brief
from rayapp.models.positions import ScaledRotary, shiftable_columns
from rayapp.objectives import attention, probes
from rayapp.objectives.balancing import Balancer
from rayapp.objectives.base import Collectives, Objective, StepPlan
from rayapp.objectives.head import FusedHead
from rayapp.recipe import Recipe
from rayapp.recipe.schema import Resets


class Inputs(NamedTuple):
    ids_BT: np.ndarray
    real_BT: np.ndarray
    """False for padding."""
    lengths_BT: np.ndarray
    """Of the sequence that each token is in."""
    options: dict[str, Any]
    """Further arguments of the model."""
    segments: Sequence[int] | None = None
    """The lengths of the stretches that attend only within themselves, through all rows."""


class LanguageObjective(Objective):
    def __init__(self, model: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(model)
        self._dtype, self._rotary = dtype, ScaledRotary(model)
        self.head: FusedHead | None = None
        self.balancer: Balancer | None = None
        self.segmented = False
        """Whether packed rows are attended to by segments, and not under a mask."""
        self.varlen = False
        """Whether by torch's variable-length kernel."""
        self.unbatched = False
        """Whether each sequence gets a forward pass of its own, without padding."""

    @classmethod
    def from_recipe(cls, model: Any, dtype: torch.dtype, recipe: Recipe) -> Self:
        return cls(model, dtype)

    def prepare(self, recipe: Recipe, reader: BatchReader) -> None:
        """Loads what it needs besides the model. A trace of memory leaves this out."""

    def use_reference(self, reference: Any, sources: dict[str, Rows]) -> None:
        """Given a `Scorer`, if the objective's spec asks for a reference."""
        raise NotImplementedError

    @property
    def network(self) -> Any:
        """The part of the model that takes tokens and gives something for each."""
        return self.model

    @property
    def shared_columns(self) -> int:
        """The width of a row that several sequences may share. A longer one must begin a row."""
        return shiftable_columns(self.model.config, masked=not self.segmented)

    def examine(self, resets: Resets = Resets(), segments: bool = True, only_halved: bool = False) -> None:
        """Refuses a model that cannot be trained so, and fuses its head if it can. Once it is on its devices.

        With `segments`, packed rows are attended to by segments if the model allows it. It is examined in
        float32 unless it runs `only_halved`.
        """
        halved = only_halved or any(weight.dtype != torch.float32 for weight in self.parameters())
        with self.autocast() if halved else nullcontext():
            self.infer(lambda: self._examine(resets, segments))

    def use_segments(self, serves: Callable[[], bool] = lambda: True) -> bool:
        """Switches the model to attention by segments, and back unless it runs so and that `serves`."""
        stock = attention.attention_of(self.model)
        if attention.accept_segments(self.model) and probes.runs_on_segments(self.network) and serves():
            return True
        attention.use_attention(self.model, stock)
        return False

    def before_forward(self, work: StepPlan, workers: Collectives) -> None:
        if self.balancer:
            self.balancer.begin_step(*workers.sum([work.terms, sum(part.tokens for part in work.parts)]))

    def after_update(self, workers: Collectives) -> dict[str, float]:
        return self.balancer.end_step(workers) if self.balancer else {}

    def autocast(self, cache: bool = False) -> AbstractContextManager[Any]:
        """With `cache`, every rounded weight is kept to its end. That pays only if each is used many times."""
        halved = self._dtype != torch.float32
        return torch.autocast(self.model.device.type, self._dtype, enabled=halved, cache_enabled=cache)

    def _examine(self, resets: Resets, segments: bool) -> None:
        name = type(self.model).__name__
        try:
            causal = probes.is_causal(self.network)
            if self._dtype != torch.float32:
                with self.autocast():
                    probes.run_on_a_few_tokens(self.network)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise UserError(f"model: {name} does not run with these settings: {brief(error)}") from None
        if not causal:
            raise UserError(f"model: {name} sees later tokens, so it cannot learn to predict them.")
        self.head = probes.find_fused_head(self.model)
        self._examine_packing(resets, segments)

    def _examine_packing(self, resets: Resets, segments: bool) -> None:
        self.segmented = segments and resets.attention and self._try_segments(resets)
        if not (self.segmented or probes.honours(self.network, resets)):
            name = type(self.model).__name__
            if not resets.attention:
                raise UserError(f"data.reset_position_ids: {name} makes no use of position ids.")
            key = "isolate_documents" if resets.positions else "reset_attention_mask"
            raise UserError(f"data.{key}: in {name}, documents in a row cannot be kept apart.")

    def _try_segments(self, resets: Resets) -> bool:
        return self.use_segments(lambda: probes.segments_isolate(self.network, resets.positions))

    def _next_token_loss(
        self, inputs: Inputs, trained: np.ndarray, targets: np.ndarray | None = None
    ) -> Tensor:
        """Summed. `trained` counts positions through all rows. `targets` default to the inputs there."""
        output, values_N_, targets_N = self._predicting(inputs, trained, targets)
        if self.head is None:
            loss = torch.nn.functional.cross_entropy(values_N_, targets_N, reduction="sum")
        else:
            loss = self.head.loss(values_N_, targets_N, self._dtype)
        # transformers' own balancing loss, if the config asks for it and ours is off.
        if self.training and isinstance(balance := getattr(output, "aux_loss", None), Tensor):
            loss = loss + getattr(self.model, "router_aux_loss_coef", 0.0) * len(trained) * balance
        return loss

    def _log_probs(self, inputs: Inputs, trained: np.ndarray, temperature: float) -> Tensor:
        _, values_N_, targets_N = self._predicting(inputs, trained)
        if self.head is None:
            return -torch.nn.functional.cross_entropy(values_N_ / temperature, targets_N, reduction="none")
        return self.head.log_probs(values_N_, targets_N, self._dtype, temperature)

    def _predicting(
        self, inputs: Inputs, trained: np.ndarray, targets: np.ndarray | None = None
    ) -> tuple[Any, Tensor, Tensor]:
        """The model's output; what precedes each trained token, as the head's input or else as logits; the tokens."""
        before_N = self._on_device(trained - 1)
        targets_N = self._on_device(inputs.ids_BT.ravel()[trained] if targets is None else targets)
        if self.head is None:
            output = self._run(inputs)
            return output, output.logits.flatten(0, 1).index_select(0, before_N).float(), targets_N
        captured = []

        def divert(_: Any, arguments: tuple[Tensor]) -> Tensor:
            captured.append(arguments[0])
            return arguments[0][:1, :1].detach()

        # The model's own forward pass, whatever it does before the head, which gets a single position.
        with self.head.layer.register_forward_pre_hook(divert):
            output = self._run(inputs)
        return output, captured[0].flatten(0, 1).index_select(0, before_N), targets_N

    def _run(self, inputs: Inputs) -> Any:
        options = {
            key: self._on_device(one) if isinstance(one, np.ndarray) else one
            for key, one in inputs.options.items()
        }
        if self.balancer and self.training:
            real_N = inputs.real_BT.ravel()
            # One flag for a whole row also serves when an earlier pass of another length is recomputed.
            options |= self.balancer.begin_pass(self._on_device(real_N[:1] if self.unbatched else real_N))
        with (
            self.autocast(),
            attention.packed(inputs.segments, self.varlen),
            self._rotary.of(inputs.lengths_BT),
        ):
            # With a cache, transformers ignores where positions restart.
            return self.network(input_ids=self._on_device(inputs.ids_BT), **options, use_cache=False)

    def _on_device(self, array: np.ndarray) -> Tensor:
        tensor, device = torch.from_numpy(array.astype(np.int64)), self.model.device
        # From memory that is not pinned, the host would wait for the GPU to catch up.
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
