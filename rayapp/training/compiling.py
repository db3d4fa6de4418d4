"""How a model's blocks run in training: compiled or eagerly, with or without activation checkpointing."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from rayapp.errors import UserError, causes
from rayapp.models import build
from rayapp.objectives import head
from rayapp.training import hardware
from rayapp.training.activation_checkpointing import run_checkpointed, selective_contexts

BACKEND: Any = "inductor"
# For each kind of block, times each shape of a micro-batch. Beyond it torch stops compiling.
_MAX_GRAPHS = 64


class BlockRunner:
    """Replaces each block's `forward`, inside FSDP's hooks. Blocks of one kind share a graph.

    It tries a full graph, then a graph with breaks, then eager mode, and never goes back.
    """

    def __init__(self, checkpointing: bool | str, note: Callable[[str], None]) -> None:
        self._checkpointing, self._note = checkpointing, note
        self._forwards: list[Callable[..., Any]] = [self._checkpointed(_forward, compiled=False)]
        self._tried: set[torch.nn.Module] = set()

    @property
    def compiles(self) -> bool:
        return len(self._forwards) > 1

    def take(self, model: Any) -> None:
        if self._checkpointing and not model.supports_gradient_checkpointing:
            raise UserError(f"train.activation_checkpointing: {type(model).__name__} does not support it.")
        for block in build.blocks(model) if self._checkpointing or self.compiles else ():
            block.forward = functools.partial(self._run, block)

    def compile(self, fused_head: head.FusedHead | None, dynamic: bool) -> None:
        """With `dynamic`, one graph serves micro-batches of any shape."""
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_GRAPHS)
        # transformers sets and resets a context variable in every attention layer.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        torch._dynamo.config.specialize_float = True  # Or dynamic shapes would have each graph made twice.
        compiled = functools.partial(torch.compile, backend=BACKEND, dynamic=dynamic)
        # A graph break inside a checkpoint would leave the whole block uncompiled, with no warning.
        forwards = [compiled(self._checkpointed(_forward_full_graph, compiled=True), fullgraph=True)]
        if self._checkpointing != "selective":
            forwards.append(self._checkpointed(compiled(_forward), compiled=False))
        self._forwards[:0] = forwards
        if fused_head:
            softmax = torch.compile(head.chunk_loss_to_compile, backend=BACKEND, dynamic=dynamic or None)
            fused_head.chunk_loss = functools.partial(self._chunk_loss, softmax)

    def _checkpointed(self, forward: Callable[..., Any], compiled: bool) -> Callable[..., Any]:
        if not self._checkpointing:
            return forward
        contexts = selective_contexts(compiled) if self._checkpointing == "selective" else None

        def run(block: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
            return run_checkpointed(functools.partial(forward, block), contexts, *arguments, **options)

        return run

    def _run(self, block: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        # Validation, references and sampling are too little work, in too many shapes, to repay compiling.
        if not (block.training and torch.is_grad_enabled()):
            return _forward(block, *arguments, **options)
        while self.compiles:
            try:
                return self._run_compiled(block, *arguments, **options)
            except _compiler_errors() as error:
                self._fall_back(error)
        return self._forwards[0](block, *arguments, **options)

    def _run_compiled(self, block: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        if block in self._tried or not self._checkpointing:
            return self._forwards[0](block, *arguments, **options)
        before = [weight._version for weight in block.parameters()]
        output = self._forwards[0](block, *arguments, **options)
        self._tried.add(block)
        if before == [weight._version for weight in block.parameters()]:
            return output
        # Gemma 3n clamps some. Recomputed, that would spoil what the graph has kept for the backward pass.
        del self._forwards[:-1]
        self._note(
            "Warning: this model's blocks change their weights, so they are checkpointed without compiling."
        )
        return self._forwards[0](block, *arguments, **options)

    def _chunk_loss(self, compiled: Callable[..., Any], *arguments: Any) -> Any:
        if self.compiles:
            try:
                return compiled(*arguments)
            except _compiler_errors() as error:
                self._fall_back(error, entirely=True)
        return head.chunk_loss(*arguments)

    def _fall_back(self, error: Exception, entirely: bool = False) -> None:
        if any(map(hardware.ran_out_of_memory, causes(error))):
            raise error
        exceptions = torch._dynamo.exc
        broken = isinstance(error, exceptions.BackendCompilerFailed | exceptions.ShortenTraceback)
        del self._forwards[: -1 if broken or entirely else 1]
        if broken:
            self._note(
                f"Warning: torch.compile does not work here, so training runs eagerly: {reason(error)}"
            )
        elif not self.compiles:
            remedy = " activation_checkpointing=true allows it in parts." * (
                self._checkpointing == "selective"
            )
            self._note(
                f"Warning: this model's blocks cannot be compiled whole ({reason(error)}), so they run eagerly.{remedy}"
            )


def reason(error: Exception) -> str:
    """The compiler's own error, without torch's advice on debugging."""
    inner = getattr(error, "inner_exception", None) or error
    return f"{type(inner).__name__}: {next(iter(str(inner).strip().splitlines()), '')}"


def _compiler_errors() -> tuple[type[Exception], ...]:
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def _forward(block: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    return type(block).forward(block, *arguments, **options)


def _forward_full_graph(block: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    """torch remembers by function what it could not compile, so the attempt at one graph has its own."""
    return type(block).forward(block, *arguments, **options)
