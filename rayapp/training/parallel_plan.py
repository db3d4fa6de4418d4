"""Reads from a model's config which layers tensor and expert parallelism divide, and into how many parts they can."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch

from rayapp.errors import UserError
from rayapp.models import build
from rayapp.models.metadata import layer_configs
from rayapp.models.positions import max_shared_row_length
from rayapp.models.quantized_base import BLOCK
from rayapp.recipe import Recipe
from rayapp.training.layout import ParallelLayout


class Style(NamedTuple):
    dim: int
    """The weight's divided dimension: 0 for the outputs, 1 for the inputs."""
    whole_activations: bool
    """Whether the layers before and after it work on whole activations."""


STYLES = {
    "colwise": Style(0, False),
    "rowwise": Style(1, False),
    "colwise_gather_output": Style(0, True),
    "rowwise_split_input": Style(1, True),
}
# These need nothing here, since the gradient of any undivided weight is summed over all workers.
_UNDIVIDED = {
    *("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj"),
    *("embedding_rowwise", "embedding_colwise"),
}
_EXPERTS, _EXPERT_WEIGHT = "ep_dispatch_experts", "grouped_gemm"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class Limit(NamedTuple):
    """A degree of parallelism must divide `number`."""

    number: int
    reason: str


class ParallelPlan:
    def __init__(self, model: Any, recipe: Recipe) -> None:
        """`model` may be on the meta device, and has no adapters yet."""
        text, self._name = model.config.get_text_config(), model.config.model_type
        self._tensor_plan = getattr(text, "base_model_tp_plan", None) or {}
        self._expert_plan = getattr(text, "base_model_ep_plan", None) or {}
        blocks, layers = build.blocks(model), layer_configs(model.config)
        self._block_classes = tuple(set(map(type, blocks)))  # A tower's blocks have layers of the same names.
        heads = math.gcd(*(getattr(one, "num_attention_heads", 0) for one in layers))
        key_heads = math.gcd(*(getattr(one, "num_key_value_heads", None) or heads for one in layers))
        self.limits = {
            "tensor": self._tensor_limit(blocks, heads, key_heads, bool(recipe.model.quantization)),
            "context": self._context_limit(model, heads, recipe.data.sequence_length),
            "expert": self._expert_limit(blocks),
        }

    def linear_layers(self, block: torch.nn.Module) -> dict[str, Style]:
        """The block's layers that tensor parallelism divides, by name."""
        found = self._matches(block, self._tensor_plan)
        return {name: STYLES[style] for name, style in found.items() if style in STYLES}

    def experts(self, block: torch.nn.Module) -> list[str]:
        """The names of the block's modules that stack experts."""
        return [name for name, style in self._matches(block, self._expert_plan).items() if style == _EXPERTS]

    def problem(self, layout: ParallelLayout) -> str | None:
        for name, (number, reason) in self.limits.items():
            degree = getattr(layout, name)
            if name == "context" and number > 1 and layout.tensor > 1:
                number //= math.gcd(number, layout.tensor)
                reason += f", of which a tensor worker has {number}"
            if number % degree:
                return f"cluster.{name}_parallel cannot be {degree}: {reason}. It can be {_divisors(number)}."
        return None

    def checked(self, layout: ParallelLayout) -> Self:
        if problem := self.problem(layout):
            raise UserError(problem)
        return self

    def _matches(self, block: torch.nn.Module, plan: Mapping[str, str]) -> dict[str, str]:
        """A plan's keys are like `layers.*.mlp.up_proj`, where a star stands for a number."""
        inside = {key.partition("*.")[2]: style for key, style in plan.items() if "*." in key}
        names = dict(block.named_modules()) if isinstance(block, self._block_classes) else {}
        return {name: inside[key] for name in names if (key := re.sub(r"\b\d+\b", "*", name)) in inside}

    def _tensor_limit(self, blocks: list[Any], heads: int, key_heads: int, quantized: bool) -> Limit:
        if unknown := _unknown(self._tensor_plan, {*STYLES, *_UNDIVIDED}):
            return Limit(1, f"the tensor plan of {self._name} has the style {unknown}")
        widths = set()
        for block in blocks:
            for name, style in self.linear_layers(block).items():
                if type(layer := block.get_submodule(name)) is not torch.nn.Linear:
                    return Limit(
                        1, f"the tensor plan of {self._name} divides {name}, which is no linear layer"
                    )
                siblings = block.get_submodule(name.rpartition(".")[0]).named_parameters()
                if any("norm" in key and one.ndim > 1 for key, one in siblings):
                    return Limit(
                        1, f"this {self._name} has a norm for each head, which its plan does not divide"
                    )
                width = layer.weight.shape[style.dim]
                if quantized and style.dim:
                    width = 1 if width % BLOCK else width // BLOCK
                widths.add(width)
        if not widths:
            return Limit(1, f"the config of {self._name} has no plan that divides its blocks")
        reason = f"this model has {heads} attention heads and {key_heads} key-value heads"
        if (number := math.gcd(heads, key_heads, *widths)) < math.gcd(heads, key_heads):
            odd = min(width for width in widths if width % math.gcd(heads, key_heads))
            reason += f", and a layer of {odd:,} {'outputs or quantized blocks' if quantized else 'features'}"
        return Limit(number, reason)

    def _context_limit(self, model: Any, heads: int, length: int) -> Limit:
        kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
        if not heads or set(kinds) - _ATTENTION_LAYERS:
            return Limit(1, f"{self._name} mixes tokens by other means than attention")
        if not model._supports_attention_backend:
            return Limit(1, f"{self._name} takes no other attention function than its own")
        if (longest := max_shared_row_length(model.config)) < length:
            return Limit(1, f"in rows of over {longest:,} tokens, {self._name} goes by a token's column")
        return Limit(heads, f"this model has {heads} attention heads")

    def _expert_limit(self, blocks: list[Any]) -> Limit:
        if unknown := _unknown(self._expert_plan, {_EXPERTS, _EXPERT_WEIGHT}):
            return Limit(1, f"the expert plan of {self._name} has the style {unknown}")
        stacks = [block.get_submodule(name) for block in blocks for name in self.experts(block)]
        if not stacks:
            return Limit(1, f"the config of {self._name} has no plan for experts")
        if not all(map(_is_plain_stack, stacks)):
            return Limit(1, f"the experts of {self._name} are more than stacks of matrices")
        count = math.gcd(*(one.num_experts for one in stacks))
        return Limit(count, f"this model has {count} experts in a layer")


def plan_for(recipe: Recipe, config: Any, layout: ParallelLayout) -> ParallelPlan | None:
    """None if the layout needs no plan. Refuses one that the model cannot take."""
    if not layout.divides_model:
        return None
    return ParallelPlan(build.create(config, recipe.model, "meta"), recipe).checked(layout)


def _is_plain_stack(experts: Any) -> bool:
    """Whether it has transformers' interface for experts, and only weights with an entry for each."""
    own = list(experts.parameters(recurse=False))
    return (
        hasattr(experts, "is_transposed")
        and len(own) == len([*experts.parameters(), *experts.buffers()])
        and all(len(weight) == getattr(experts, "num_experts", None) for weight in own)
    )


def _unknown(plan: Mapping[str, str], known: Iterable[str]) -> str | None:
    styles = sorted(set(map(str, plan.values())).difference(known))
    return f"{styles[0]}, which rayapp does not know" if styles else None


def _divisors(number: int) -> str:
    *smaller, largest = (str(one) for one in range(1, number + 1) if number % one == 0)
    return f"{', '.join(smaller)} or {largest}" if smaller else "only 1"
