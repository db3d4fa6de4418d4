"""Holds a model whose layers are divided among workers, and picks the way of holding that a layout calls for."""

from typing import Any

import torch

from rayapp.models import build
from rayapp.training.expert_parallel import ExpertDispatcher
from rayapp.training.group import WorkerGroup
from rayapp.training.parallel import Replicated, Sharded
from rayapp.training.parallel_plan import ParallelPlan
from rayapp.training.tensor_parallel import connect_layer, divide_layer, divide_weight


class Divided(Sharded):
    """Tensor and expert parallelism. FSDP then shards each part over the workers that have the same one."""

    def __init__(self, group: WorkerGroup, dtype: torch.dtype, plan: ParallelPlan) -> None:
        from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init

        super().__init__(group, dtype)
        self._plan, self._meshes, self._placements = plan, {}, {}
        for kind in group.holdings.keys() - {"whole"}:
            mesh: Any = group.holdings[kind].mesh
            sharding: Any = _fsdp_init._get_mesh_info(mesh[mesh.mesh_dim_names[:-1]])
            self._meshes[kind] = mesh[kind]
            self._placements[kind] = _fsdp_common.ShardPlacementResult(None, sharding)

    def take_block(self, block: torch.nn.Module) -> None:
        for name, style in self._plan.linear_layers(block).items() if "tensor" in self._meshes else ():
            divide_layer(block.get_submodule(name), style, self._meshes["tensor"], self.group.split.tensor)
        for name in self._plan.experts(block) if "expert" in self._meshes else ():
            experts = block.get_submodule(name)
            for weight in dict(experts.named_parameters()):
                divide_weight(experts, weight, 0, self._meshes["expert"])
        self._shard(block, shard_placement_fn=lambda weight: self._placements.get(self.group.kind_of(weight)))

    def take_frozen(self, objective: Any) -> Any:
        """Only now does the model have its adapters, which the collectives must enclose."""
        tensor = self.group.split.tensor
        for block in build.blocks(objective.model):
            for name, style in self._plan.linear_layers(block).items() if tensor.size > 1 else ():
                connect_layer(block.get_submodule(name), style, tensor)
            for name in self._plan.experts(block) if self._plan.limits["expert"].number > 1 else ():
                ExpertDispatcher(block.get_submodule(name), self.group.experts, tensor)
        return super().take_frozen(objective)


def parallel_for(group: WorkerGroup, dtype: torch.dtype, plan: ParallelPlan | None) -> Replicated:
    if plan and len(group.holdings) > 1:
        return Divided(group, dtype, plan)
    return Sharded(group, dtype) if group.sharded else Replicated(group)
