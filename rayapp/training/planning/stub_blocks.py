"""Speeds up tracing a deep model: most blocks become stubs that only allocate what a traced block did."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from rayapp.models import build
from rayapp.training.planning.tracker import MemoryTracker


class BlockStubs:
    """Replaces a model's blocks with stubs, except the first two or three and the last of each kind."""

    def __init__(self, model: Any, tracker: MemoryTracker) -> None:
        self.tracker, self.output = tracker, None
        self._model, self._times = model, dict[torch.nn.Module, list[int]]()
        self.stubs: list[StubBlock] = []
        blocks = build.blocks(model)
        kinds = list(map(_kind, blocks))
        left, names = Counter(kinds), {module: name for name, module in model.named_modules()}
        # The first block differs in what it keeps, and FSDP frees a block's buffer only in the next.
        templates: dict[Any, torch.nn.Module] = {}
        latest = None
        for number, (block, kind) in enumerate(zip(blocks, kinds, strict=True)):
            left[kind] -= 1
            if kind in templates and left[kind]:
                self.stubs.append(StubBlock(block, templates[kind], self))
                model.set_submodule(names[block], self.stubs[-1])
                continue
            if latest:
                templates.setdefault(*latest)
            latest = (kind, block) if number else None

    def add_hooks(self) -> None:
        """Measures each block. Call it after FSDP has added its hooks, so that these enclose them."""

        def before(block: torch.nn.Module, *_: Any) -> None:
            self.tracker.part, self._times[block] = "activations", [self.tracker.now()]

        def after(block: torch.nn.Module, _: Any, output: Any) -> None:
            self._times[block].append(self.tracker.now())
            last = block is blocks[-1]
            self.tracker.part, self.output = ("output layer", None) if last else ("activations", output)
            if last and _hidden(output).requires_grad:
                _hidden(output).register_hook(lambda _: setattr(self.tracker, "part", "activations"))

        blocks = build.blocks(self._model)
        for block in blocks:
            block.register_forward_pre_hook(before, prepend=True)
            block.register_forward_hook(after)

    def activation_bytes(self, block: torch.nn.Module) -> int:
        return self.tracker.still_held(*self._times[block])

    def add_weights(self, adapters: bool) -> None:
        """Gives the stubs their weights: adapters before FSDP's root shards them, and the rest afterwards."""
        for stub in self.stubs:
            for name, weight in stub.template.named_parameters():
                if ("lora_" in name) == adapters:
                    stub.weights.append(Parameter(torch.empty_like(weight), weight.requires_grad))


class StubBlock(torch.nn.Module):
    def __init__(self, block: torch.nn.Module, template: torch.nn.Module, owner: BlockStubs) -> None:
        super().__init__()
        # Set this way, they do not become submodules.
        vars(self).update(_block=block, template=template, _owner=owner)
        self._kept: Tensor | None = None
        self.weights = torch.nn.ParameterList()

    def __getattr__(self, name: str) -> Any:
        """A model may ask a block for its type of attention."""
        return self._modules[name] if name in self._modules else getattr(self._block, name)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = self._owner.output
        hidden = _hidden(output)
        if hidden.requires_grad:
            self._kept = torch.empty(self._owner.activation_bytes(self.template), dtype=torch.uint8)
            hidden.register_hook(self._backward)
        return output

    def _backward(self, _: Tensor) -> None:
        self._kept = None
        for weight in self.weights:
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.empty_like(weight)


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _kind(block: torch.nn.Module) -> Any:
    """A key that is equal for blocks that differ only in their index."""
    settings = [
        (name, key, value)
        for name, module in block.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, bool | str | None) or key == "sliding_window"
    ]
    shapes = tuple((name, weight.shape) for name, weight in block.named_parameters())
    return type(block), shapes, tuple(settings)
