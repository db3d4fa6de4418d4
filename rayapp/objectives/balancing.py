"""Keeps the experts of a mixture evenly loaded. N: tokens in a micro-batch, E: experts, K: experts per token.

Both methods use the loads of the whole previous step, so neither depends on how a step's rows are divided.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from rayapp.errors import UserError
from rayapp.models import experts
from rayapp.objectives.base import Collectives
from rayapp.recipe import Recipe

EXPERT_LOAD = "expert_load"


class _AddLoss(torch.autograd.Function):
    """The identity on a tensor. Its backward pass acts as if `loss` had been added to the objective's loss."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)


class _RouterHook:
    """A forward hook on one router, which adds its balancing loss and counts each expert's tokens."""

    def __init__(self, router: experts.Router, scores_NE: Tensor) -> None:
        self.output, self.bias, self.top_k = router.output, router.bias, router.top_k
        self.experts = scores_NE.shape[1] if router.bias is None else router.bias.numel()
        self.normalised = bool((scores_NE >= 0).all() & ((scores_NE.float().sum(1) - 1).abs() < 0.02).all())
        self.real_N = torch.zeros(0, device=scores_NE.device)
        self.cost_E = torch.zeros(self.experts, device=scores_NE.device)
        """The balancing loss of a token that gives all its probability to an expert."""
        # Its gradient is the count of each expert's tokens. Gradients are added once, even under activation
        # checkpointing, and need no side effect in compiled code.
        self.counter_E = torch.zeros(self.experts, device=scores_NE.device, requires_grad=True)

    def observe(self, module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        if not (module.training and torch.is_grad_enabled()):
            return None
        outputs = list(output) if isinstance(output, tuple) else [output]
        scores_NE = outputs[self.output].flatten(0, -2)[:, : self.experts].float()
        chosen_NK, weights = None, self.output
        for index, one in reversed(list(enumerate(outputs))):
            if isinstance(one, Tensor) and index != self.output:
                if one.is_floating_point():
                    weights = index
                elif one.ndim == 2:
                    chosen_NK = one
        if chosen_NK is None:
            chosen_NK = scores_NE.topk(self.top_k).indices
        real_NK = self.real_N[:, None].expand_as(chosen_NK)
        counts_E = torch.zeros_like(self.cost_E).scatter_add(0, chosen_NK.flatten(), real_NK.flatten())
        shares_NE = scores_NE if self.normalised else scores_NE.softmax(1)
        loss = (shares_NE * self.cost_E * self.real_N[:, None]).sum() + (counts_E * self.counter_E).sum()
        outputs[weights] = _AddLoss.apply(outputs[weights], loss)
        return tuple(outputs) if isinstance(output, tuple) else outputs[0]


class Balancer:
    def __init__(self, model: Any, layers: list[_RouterHook], recipe: Recipe) -> None:
        train, self._layers = recipe.train, layers
        self.method = _method(recipe, any(layer.bias is not None for layer in layers))
        weight = train.expert_loss_weight or experts.balancing_loss_weight(model.config)
        self._loss_weight, self._bias_rate = weight * (self.method == "loss"), train.expert_bias_rate
        self._options = experts.without_own_balancing(model.config) if self.method != "none" else {}
        self.load = torch.zeros(sum(layer.experts for layer in layers), dtype=torch.float64)
        """The share of the last step's tokens that chose each expert, layer after layer."""
        self._tokens = 1.0

    def begin_step(self, terms: float, tokens: float) -> None:
        """Sets the weights of the Switch Transformers loss (Fedus et al., 2021), averaged over layers.

        That loss is a mean over the step's `tokens`, but the summed loss will be divided by its `terms`.
        """
        self._tokens = max(tokens, 1)
        scale = self._loss_weight * terms / self._tokens / len(self._layers)
        for layer, load_E in zip(self._layers, self._by_layer(self.load), strict=True):
            layer.cost_E.copy_(scale * layer.experts * load_E)
            layer.counter_E.grad = None  # A skipped step leaves its counts.

    def begin_micro_batch(self, real_N: Tensor) -> dict[str, Any]:
        """Takes a mask of the tokens that are no padding, and returns extra arguments for the model."""
        real_N = real_N.float()
        for layer in self._layers:
            layer.real_N = real_N
        return self._options

    @torch.no_grad()
    def end_step(self, workers: Collectives) -> dict[str, float]:
        own = []
        for layer in self._layers:
            counts_E, layer.counter_E.grad = layer.counter_E.grad, None
            own.append(layer.counter_E if counts_E is None else counts_E)
        counts = torch.tensor(workers.sum(torch.cat(own).tolist()), dtype=torch.float64)
        self.load.copy_(counts / self._tokens)
        for layer, counts_E in zip(self._layers, self._by_layer(counts), strict=True):
            if self.method == "bias" and layer.bias is not None:  # As in DeepSeek-V3 (Wang et al., 2024).
                change_E = self._bias_rate * (counts_E.mean() - counts_E).sign()
                layer.bias.add_(change_E.view_as(layer.bias).to(layer.bias))
        worst = [float(one.max() / one.mean()) for one in self._by_layer(counts) if one.any()]
        return {"expert_imbalance": max(worst)} if worst else {}

    def _by_layer(self, values: Tensor) -> list[Tensor]:
        return list(values.split([layer.experts for layer in self._layers]))


def make_balancer(model: Any, run: Callable[[], int], recipe: Recipe) -> Balancer | None:
    """None for a model without routers. `run` makes a forward pass, and returns its number of tokens."""
    routers, outputs = experts.routers(model), {}
    if not routers:
        return None

    def record(module: Any, _: Any, output: Any) -> None:
        outputs[module] = output

    with ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.module.register_forward_hook(record))
        tokens = run()
    layers = []
    for router in routers:
        output = outputs.get(router.module)
        scores = output[router.output] if isinstance(output, tuple) else output
        if isinstance(scores, Tensor) and scores.shape[:-1].numel() == tokens:
            layers.append(_RouterHook(router, scores.flatten(0, -2)))
            router.module.register_forward_hook(layers[-1].observe)
    return Balancer(model, layers, recipe) if layers else None


def _method(recipe: Recipe, has_biases: bool) -> str:
    train, frozen = recipe.train, bool(recipe.model.lora)
    if train.expert_balancing == "bias" and not has_biases:
        raise UserError("train.expert_balancing: this model's routers have no bias. Use auto or loss.")
    if train.expert_balancing != "auto":
        return train.expert_balancing
    if not train.spec.predicts_tokens or (has_biases and frozen):
        return "none"
    return "bias" if has_biases else "loss"
