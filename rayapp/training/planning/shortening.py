"""Stand-ins for most of a deep model's blocks, which take the memory of a traced one and none of its time."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from rayapp.models import build
from rayapp.training.planning.tracker import MemoryTracker


class Shortening:
    """Of each kind of block, the first two or three and the last are traced."""

    def __init__(self, model: Any, tracker: MemoryTracker) -> None:
        self.tracker, self.output = tracker, None
        self._model, self._times = model, dict[torch.nn.Module, list[int]]()
        self.stand_ins: list[StandIn] = []
        blocks = build.blocks(model)
        kinds = list(map(_kind, blocks))
        left, names = Counter(kinds), {module: name for name, module in model.named_modules()}
        # The first block differs in what it keeps, and FSDP frees a block's buffer only in the next.
        examples: dict[Any, torch.nn.Module] = {}
        latest = None
        for number, (block, kind) in enumerate(zip(blocks, kinds, strict=True)):
            left[kind] -= 1
            if kind in examples and left[kind]:
                self.stand_ins.append(StandIn(block, examples[kind], self))
                model.set_submodule(names[block], self.stand_ins[-1])
                continue
            if latest:
                examples.setdefault(*latest)
            latest = (kind, block) if number else None

    def watch(self) -> None:
        """Once FSDP has its hooks, which these are to surround."""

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

    def kept_by(self, block: torch.nn.Module) -> int:
        return self.tracker.still_held(*self._times[block])

    def add_weights(self, adapters: bool) -> None:
        """FSDP's root takes the adapters, so they come before it does, and the others after."""
        for stand_in in self.stand_ins:
            for name, weight in stand_in.example.named_parameters():
                if ("lora_" in name) == adapters:
                    stand_in.weights.append(
                        torch.nn.Parameter(torch.empty_like(weight), weight.requires_grad)
                    )


class StandIn(torch.nn.Module):
    def __init__(self, block: torch.nn.Module, example: torch.nn.Module, shortening: Shortening) -> None:
        super().__init__()
        # Not as submodules.
        vars(self).update(_block=block, example=example, _shortening=shortening)
        self._kept: Tensor | None = None
        self.weights = torch.nn.ParameterList()

    def __getattr__(self, name: str) -> Any:
        """A model may ask a block for its type of attention."""
        return self._modules[name] if name in self._modules else getattr(self._block, name)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = self._shortening.output
        hidden = _hidden(output)
        if hidden.requires_grad:
            self._kept = torch.empty(self._shortening.kept_by(self.example), dtype=torch.uint8)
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
    """Blocks of a kind differ only in their number."""
    settings = [
        (name, key, value)
        for name, module in block.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, bool | str | None) or key == "sliding_window"
    ]
    return (
        type(block),
        tuple((name, weight.shape) for name, weight in block.named_parameters()),
        tuple(settings),
    )
