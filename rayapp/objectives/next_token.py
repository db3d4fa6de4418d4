"""Predict each trained token from those before it. B: rows, T: tokens per row, N: trained tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.data.batches import Batch
from rayapp.errors import UserError, brief
from rayapp.objectives import probes
from rayapp.objectives.head import FusedHead


class NextToken(torch.nn.Module):
    def __init__(self, model: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model, self._dtype = model, dtype
        self.head: FusedHead | None = None

    @torch.no_grad()
    def examine(self, isolate_documents: bool = False) -> None:
        """Refuses a model that cannot be trained so, and fuses its head if it can. Once it is on its devices."""
        model = self.model
        name = type(model).__name__
        model.eval()
        try:
            causal = probes.is_causal(model)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise UserError(f"model: {name} does not run with these settings: {brief(error)}") from None
        if not causal:
            raise UserError(f"model: {name} sees later tokens, so it cannot learn to predict them.")
        if isolate_documents and not probes.isolates_documents(model):
            raise UserError(f"data.isolate_documents: in {name}, documents in a row cannot be kept apart.")
        self.head = probes.find_fused_head(model)
        self.train()

    def forward(self, batch: Batch) -> Tensor:
        # Found on the host: selecting by a mask would make a GPU wait.
        trained = np.flatnonzero(batch.trained_BT)
        before_N, targets_N = (
            self._on_device(trained - 1),
            self._on_device(batch.input_ids_BT.ravel()[trained]),
        )
        if self.head is None:
            output = self._run(batch)
            logits_NV = output.logits.flatten(0, 1).index_select(0, before_N).float()
            loss = torch.nn.functional.cross_entropy(logits_NV, targets_N, reduction="sum")
        else:
            output, hidden_BTH = self._run_up_to(self.head.layer, batch)
            loss = self.head.loss(hidden_BTH.flatten(0, 1).index_select(0, before_N), targets_N, self._dtype)
        if self.training and isinstance(balance := getattr(output, "aux_loss", None), Tensor):
            loss = loss + getattr(self.model, "router_aux_loss_coef", 0.0) * len(trained) * balance
        return loss

    def _run_up_to(self, layer: torch.nn.Module, batch: Batch) -> tuple[Any, Tensor]:
        """The model's own forward pass, whatever it does before `layer`, which gets a single position."""
        captured = []

        def divert(_: Any, inputs: tuple[Tensor]) -> Tensor:
            captured.append(inputs[0])
            return inputs[0][:1, :1].detach()

        with layer.register_forward_pre_hook(divert):
            return self._run(batch), captured[0]

    def _run(self, batch: Batch) -> Any:
        inputs = {"input_ids": self._on_device(batch.input_ids_BT)}
        if batch.position_ids_BT is not None:
            inputs["position_ids"] = self._on_device(batch.position_ids_BT)
        with torch.autocast(self.model.device.type, self._dtype, enabled=self._dtype != torch.float32):
            # With a cache, transformers ignores where positions restart.
            return self.model(**inputs, use_cache=False)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self.model.device, non_blocking=True)
