"""Runs the real training step on fake tensors, as rank 0 of a fake process group, and measures its memory."""

import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes
from transformers import masking_utils

from rayapp.data.order.batches import Batch
from rayapp.data.order.example_batches import ExampleBatch, ExampleRow
from rayapp.data.shards.sequences import TokenSequence
from rayapp.models import build
from rayapp.models.config import teacher_of
from rayapp.models.patching import patched
from rayapp.models.state_dict import local
from rayapp.objectives import attention, head, model_checks
from rayapp.objectives.language import LanguageObjective
from rayapp.objectives.sequences import SequenceObjective
from rayapp.recipe import Model, Recipe
from rayapp.recipe.model import OWN_ATTENTIONS
from rayapp.training.compiling import BlockRunner
from rayapp.training.divided import parallel_for
from rayapp.training.group import WorkerGroup
from rayapp.training.objective import add_balancer, assemble, assemble_teacher, quantize_base, wants_varlen
from rayapp.training.optimizer import Optimizer
from rayapp.training.parallel import Replicated
from rayapp.training.parallel_plan import ParallelPlan
from rayapp.training.planning.estimate import TEACHER, BytesByPart
from rayapp.training.planning.stub_blocks import BlockStubs
from rayapp.training.planning.target import Target
from rayapp.training.planning.tracker import MemoryTracker

# The limit for one micro-batch, which takes about ten seconds to trace.
_MAX_OPERATIONS = 40_000
_SHORT_ROW = 64


@contextmanager
def traced(
    recipe: Recipe,
    config: Any,
    target: Target,
    dtype: torch.dtype,
    plan: ParallelPlan | None = None,
    teacher_config: Any = None,
) -> Iterator["TracedStep"]:
    """This patches torch and may make a process group, so nothing else may use torch meanwhile."""
    with ExitStack() as stack:
        layout = target.layout(recipe)
        if layout.shards or target.workers > 1:
            from torch.testing._internal.distributed.fake_pg import FakeStore

            dist.init_process_group("fake", rank=0, world_size=target.workers, store=FakeStore())
            stack.callback(dist.destroy_process_group)
        group = WorkerGroup(0, target.workers).laid_out(layout)
        # Without FSDP this leaves out DDP's wrapper, whose buckets the step counts itself.
        parallel = parallel_for(group if group.sharded else WorkerGroup(), dtype, plan)
        stack.enter_context(patched("rayapp.training.expert_parallel.split_sizes", _even_load))
        if target.card:
            on_a_gpu = functools.partial(_attend_as_on_a_gpu, functional.scaled_dot_product_attention)
            stack.enter_context(patched("torch.nn.functional.scaled_dot_product_attention", on_a_gpu))
        # FSDP joins its mesh to that of a divided weight, for which it needs real ranks.
        joining = staticmethod(_disable_current_modes()(DeviceMesh._concatenate))
        stack.enter_context(patched("torch.distributed.device_mesh.DeviceMesh._concatenate", joining))
        # `Module.to` swaps fake weights, which torch then refuses to do.
        stack.enter_context(patched("torch.utils.swap_tensors", _take_data))
        fake_mode = stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        tracker = stack.enter_context(MemoryTracker(fake_mode))
        yield TracedStep(recipe, config, target, dtype, group, parallel, tracker, teacher_config)


class TracedStep:
    def __init__(
        self,
        recipe: Recipe,
        config: Any,
        target: Target,
        dtype: torch.dtype,
        group: WorkerGroup,
        parallel: Replicated,
        tracker: MemoryTracker,
        teacher_config: Any,
    ) -> None:
        self._recipe, self._config, self._target, self._tracker = recipe, config, target, tracker
        self._parallel = parallel
        self._stubs: list[BlockStubs] = []
        self._objective, self._reference = assemble(recipe, self._make_model, dtype)
        self._stubs[0].add_weights(adapters=True)
        self._parallel.take(self._objective)
        if self._reference:
            self._parallel.take_frozen(self._reference)
        for stubs in self._stubs:
            stubs.add_weights(adapters=False)
        self._stubs[0].add_hooks()
        self._objective.split = group.split
        self._assume_probes(self._objective, dtype)
        if teacher_config:
            self._add_teacher(teacher_config, dtype)
        add_balancer(self._objective, recipe)
        BlockRunner(recipe.train.activation_checkpointing, print).take(self._objective.model)

        tracker.part, matrices = "optimizer state", build.hidden_matrices(self._objective.model)
        self._optimizer = Optimizer(self._objective, matrices, recipe.train, dtype, group)
        self._trained = [weight for weight in self._objective.parameters() if weight.requires_grad]
        # DDP keeps a bucket for every gradient.
        tracker.part, replicated = "gradients", not group.sharded and group.size > 1
        self._buckets = [torch.empty_like(weight) if replicated else None for weight in self._trained]
        self._update: BytesByPart | None = None

    def peak(self, rows: int, short_rows: bool = False) -> BytesByPart:
        """The peak of a step with micro-batches of `rows` full rows.

        `short_rows` cuts the same tokens into shorter rows, which a recurrent model loops over faster.
        """
        # Gradients exist from the second micro-batch on. DDP moves them into its buckets only in the last.
        accumulates, self._tracker.part = rows < self._target.rows(self._recipe), "gradients"
        for weight, bucket in zip(self._trained, self._buckets, strict=True):
            weight.grad = torch.empty_like(weight) if accumulates else bucket
        start = self._tracker.now()
        length = self._recipe.data.sequence_length
        pieces = -(-length // _SHORT_ROW) if short_rows else 1
        if short_rows and isinstance(self._objective, SequenceObjective):
            self._objective.packs = False  # A recurrent model cannot pack them.
        self.forward_backward(self.largest_batch(rows * pieces, -(-length // pieces)))
        backward = self._on_device(self._tracker.peak_since(start))
        if sum(backward.values()) > 2 * self._target.memory_bytes:
            return backward  # Tracing Muon's update would take long, and the run would still not fit.
        self._update = self._update or self._trace_update()
        return max(backward, self._update, key=lambda parts: sum(parts.values()))

    def forward_backward(self, batch: Batch | ExampleBatch) -> None:
        self._tracker.operations_left = _MAX_OPERATIONS
        self._tracker.part, objective = "activations", self._objective
        masked = self._recipe.data.resets.attention and not objective.segmented
        # Unable to read fake positions, transformers would always make a mask in case they restart.
        finder = masking_utils.find_packed_sequence_indices if masked else lambda _: None
        with patched("transformers.masking_utils.find_packed_sequence_indices", finder):
            self._parallel.backward(batch, last=True)
        self._tracker.operations_left = math.inf
        self._tracker.count_as("gradients", (weight.grad for weight in self._trained))
        objective.metrics.clear()

    def _trace_update(self) -> BytesByPart:
        for weight, bucket in zip(self._trained, self._buckets, strict=True):
            weight.grad = weight.grad if bucket is None else bucket
        start, self._tracker.part = self._tracker.now(), "temporary"
        self._optimizer.step(0.0)
        return self._on_device(self._tracker.peak_since(start), updating=True)

    def _on_device(self, parts: BytesByPart, updating: bool = False) -> BytesByPart:
        """With `cluster.offload`, only the state of the weight that is being updated is on a GPU."""
        if self._recipe.cluster.offload and self._target.card:
            parts["optimizer state"] = updating * 8 * max(local(weight).numel() for weight in self._trained)
        return parts

    def largest_batch(self, rows: int, length: int) -> Batch | ExampleBatch:
        """Every row is full, holds one document, and is trained throughout."""
        data, trained_T = self._recipe.data, np.arange(length) > 0
        if not self._recipe.train.spec.takes_examples:
            ids_BT, resets = np.zeros((rows, length), np.int64), data.resets
            positions_BT = ids_BT + np.arange(length) if resets.positions or resets.attention else None
            trained_BT = np.tile(trained_T, (rows, 1))
            return Batch(0, ids_BT, trained_BT, np.full(rows, length), positions_BT, resets)
        spec, sides = self._recipe.train.spec, self._recipe.train.spec.sequences_per_row
        reference = torch.empty(length - 1) if spec.samples or spec.takes_conversations else [0.0] * sides
        metadata = {"reference": reference, "baseline": 0.0, "label": 1, "advantage": 1.0}
        sequence = TokenSequence(np.zeros(length, np.int64), trained_T)
        return ExampleBatch(0, [ExampleRow([sequence] * sides, metadata)] * rows)

    def _add_teacher(self, config: Any, dtype: torch.dtype) -> None:
        self._tracker.part = TEACHER
        model = self._fake_model(config, teacher_of(self._recipe), dtype)
        teacher = self._parallel.take_frozen(assemble_teacher(self._recipe, model, dtype))
        self._stubs[-1].add_weights(adapters=False)
        self._stubs[-1].add_hooks()
        self._assume_probes(teacher, dtype)
        self._objective.use_teacher(teacher)

    def _make_model(self, is_reference: bool, dtype: torch.dtype) -> Any:
        return self._fake_model(self._config, self._recipe.model, dtype)

    def _fake_model(self, config: Any, settings: Model, dtype: torch.dtype) -> Any:
        with _disable_current_modes():
            model = build.create(config, settings, "meta")
        build.freeze_towers(model)
        self._stubs.append(BlockStubs(model, self._tracker))
        fakes: dict[Tensor, Tensor] = {}
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                if weight not in fakes:
                    empty = torch.empty(weight.shape, dtype=dtype)
                    fakes[weight] = torch.nn.Parameter(empty, weight.requires_grad)
                setattr(module, name, fakes[weight])
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        if settings.quantization:
            quantize_base(model, settings.quantization, self._parallel, dtype)
        else:
            for block in build.all_blocks(model):
                self._parallel.take_block(block)
        return model

    def _assume_probes(self, objective: LanguageObjective, dtype: torch.dtype) -> None:
        """Probing needs real values, so this assumes what it finds for nearly every model."""
        recipe, device_type, model = self._recipe, self._target.device_type, objective.model
        if type(layer := model.get_output_embeddings()) is torch.nn.Linear:
            cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
            objective.head = head.FusedHead(layer, head.LogitTransform(cap=cap))
            objective.head.chunk_positions = head.chunk_positions(device_type, layer.out_features)
            if recipe.train.compiles_on(device_type):  # Its softmax then makes no copy of the logits.
                objective.head.chunk_loss = lambda logits_CV, *_: (torch.empty(len(logits_CV)), None)
        packs = isinstance(objective, SequenceObjective) or recipe.data.resets.attention
        if (packs or objective.split.context.size > 1) and recipe.model.attention in OWN_ATTENTIONS:
            runs = functools.partial(model_checks.runs_on_segments, objective.network)
            with objective.autocast():
                objective.segmented = objective.infer(lambda: attention.use_segments(model, runs)) and packs
        objective.varlen = objective.segmented and wants_varlen(recipe, dtype) and bool(self._target.card)
        if isinstance(objective, SequenceObjective):
            objective.packs = objective.segmented


def _even_load(sent_E: Tensor, received_E: Tensor, workers: int, pairs: int) -> list[list[int]]:
    return [[len(part) for part in np.array_split(np.empty(pairs, bool), workers)]] * 2


def _take_data(weight: Tensor, other: Tensor) -> None:
    weight.data = other.data


def _attend_as_on_a_gpu(
    attend: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> Any:
    """Unlike a CPU's, CUDA's kernels take dropout and narrow values, but no float32 grouped queries."""
    if value.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and options.get("enable_gqa"):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(query, key, value, *args, **options)
    missing = query.shape[-1] - value.shape[-1]
    widened = functional.pad(value, (0, missing)) if missing > 0 else value
    return attend(query, key, widened, *args, **options | {"dropout_p": 0.0})[..., : value.shape[-1]]
