"""What the loop asks of an objective, and how each of them runs its model. N: trained positions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from rayapp.errors import UserError, brief
from rayapp.objectives import probes
from rayapp.objectives.head import FusedHead
from rayapp.objectives.tally import Tally
from rayapp.recipe.schema import Resets

Value = TypeVar("Value")


class Peers(Protocol):
    """All the workers. Every one of them must make each call."""

    @property
    def size(self) -> int: ...

    @property
    def in_step(self) -> bool:
        """Whether they hold the model between them, and so must make every forward pass together."""

    def sum(self, values: Sequence[float]) -> list[float]: ...

    def from_each(self, number: int) -> list[int]: ...

    def gather(self, value: Value) -> list[Value]: ...


class Passes(NamedTuple):
    peers: Peers
    batch_size: int
    rows: int
    """That one forward and backward pass may hold."""
    tokens: int
    """Of that many full rows."""


class Work(NamedTuple):
    parts: list[Any]
    """One for each pass, as many on every worker."""
    terms: float
    """This worker's share of the count that the summed loss is divided by."""
    tokens: int
    loss: float = 0.0
    """That is known without a pass."""


class Objective(torch.nn.Module):
    """The root that DDP or FSDP wraps. Calling it on a part gives that part's summed loss."""

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model, self._dtype = model, dtype
        self.head: FusedHead | None = None
        self.adapted = hasattr(model, "peft_config")
        self.tally = Tally(())
        self.kept: dict[str, Tensor] = {}
        """Saved with a checkpoint, and loaded if it has them."""
        self.samples: list[dict[str, Any]] = []
        """Of the last step, for the log."""

    def plan(self, batch: Any, step: int | None, passes: Passes) -> Work:
        """Does all that precedes the passes with gradients. Validation has no step."""
        raise NotImplementedError

    def saved_weights(self) -> dict[str, Tensor]:
        """By their names in a checkpoint. Tied weights appear once, frozen ones never."""
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            if tensor.requires_grad or not (self.adapted and isinstance(tensor, torch.nn.Parameter)):
                unique.setdefault(id(tensor), (f"weights.{name}", tensor.detach()))
        return dict(unique.values())

    def examine(self, resets: Resets = Resets()) -> None:
        """Refuses a model that cannot be trained so, and fuses its head if it can. Once it is on its devices."""
        halved = any(weight.dtype != torch.float32 for weight in self.parameters())
        with self._autocast() if halved else nullcontext():
            self.infer(lambda: self._examine(resets))

    def infer(self, work: Callable[[], Value]) -> Value:
        """Runs the model without gradients or dropout."""
        was_training = self.training
        self.eval()
        try:
            with torch.no_grad():
                return self.with_weights(work)
        finally:
            self.train(was_training)

    def with_weights(self, work: Callable[[], Value]) -> Value:
        """FSDP gathers the outermost weights around this, as it does around `forward`."""
        return work()

    @property
    def network(self) -> Any:
        """The part of the model that takes tokens and gives something for each."""
        return self.model

    def _examine(self, resets: Resets) -> None:
        name = type(self.model).__name__
        try:
            causal = probes.is_causal(self.network)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise UserError(f"model: {name} does not run with these settings: {brief(error)}") from None
        if not causal:
            raise UserError(f"model: {name} sees later tokens, so it cannot learn to predict them.")
        if not probes.honours(self.network, resets):
            if not resets.attention:
                raise UserError(f"data.reset_position_ids: {name} makes no use of position ids.")
            key = "isolate_documents" if resets.positions else "reset_attention_mask"
            raise UserError(f"data.{key}: in {name}, documents in a row cannot be kept apart.")
        self.head = probes.find_fused_head(self.model)

    def _next_token_loss(
        self, inputs: dict[str, Any], trained: np.ndarray, targets: np.ndarray | None = None
    ) -> Tensor:
        """Summed. `trained` counts positions through all rows. `targets` default to the inputs there."""
        output, values_N_, targets_N = self._predicting(inputs, trained, targets)
        if self.head is None:
            loss = torch.nn.functional.cross_entropy(values_N_, targets_N, reduction="sum")
        else:
            loss = self.head.loss(values_N_, targets_N, self._dtype)
        if self.training and isinstance(balance := getattr(output, "aux_loss", None), Tensor):
            loss = loss + getattr(self.model, "router_aux_loss_coef", 0.0) * len(trained) * balance
        return loss

    def _log_probs(self, inputs: dict[str, Any], trained: np.ndarray, temperature: float) -> Tensor:
        _, values_N_, targets_N = self._predicting(inputs, trained)
        if self.head is None:
            return -torch.nn.functional.cross_entropy(values_N_ / temperature, targets_N, reduction="none")
        return self.head.log_probs(values_N_, targets_N, self._dtype, temperature)

    def _predicting(
        self, inputs: dict[str, Any], trained: np.ndarray, targets: np.ndarray | None = None
    ) -> tuple[Any, Tensor, Tensor]:
        """The model's output; what precedes each trained token, as the head's input or else as logits; the tokens."""
        before_N, targets_N = (
            self._on_device(trained - 1),
            self._on_device(inputs["input_ids"].ravel()[trained] if targets is None else targets),
        )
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

    def _run(self, inputs: dict[str, Any]) -> Any:
        given = {
            key: self._on_device(one) if isinstance(one, np.ndarray) else one for key, one in inputs.items()
        }
        with self._autocast():
            # With a cache, transformers ignores where positions restart.
            return self.network(**given, use_cache=False)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.model.device.type, self._dtype, enabled=self._dtype != torch.float32)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self.model.device, non_blocking=True)
