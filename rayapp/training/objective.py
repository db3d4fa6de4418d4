"""From a recipe to its objective, with the model and any reference on this worker's device."""

import functools
from typing import Any

import torch

from rayapp.data.batches import BatchReader
from rayapp.data.encoders import reference
from rayapp.models import build, weights
from rayapp.objectives.base import Objective
from rayapp.objectives.dpo import Dpo
from rayapp.objectives.grpo import Grpo, Vocabulary
from rayapp.objectives.judges import judge_of
from rayapp.objectives.kto import Kto
from rayapp.objectives.next_token import NextToken
from rayapp.objectives.passages import OnPassages
from rayapp.objectives.reference import Scorer
from rayapp.objectives.reward import RewardModel
from rayapp.objectives.sft import Sft
from rayapp.recipe import Recipe
from rayapp.recipe.schema import Resets
from rayapp.training.parallel import Replicated, local
from rayapp.training.restoring import FROZEN_SUM, frozen_sum


def make_objective(
    recipe: Recipe,
    config: Any,
    reader: BatchReader | None,
    dtype: torch.dtype,
    parallel: Replicated,
    resuming: bool,
) -> Objective:
    """When `resuming`, the trained weights are left for the caller to load. Pretraining needs no reader."""
    lora, group = recipe.model.lora, parallel.group
    seed = None if resuming and not lora else recipe.seed
    model = weights.first_weights(
        config, recipe.model, seed, parallel.take_block, dtype if lora else torch.float32
    )
    if lora:
        from rayapp.models.lora import adapt

        adapt(model, lora, recipe.seed)
    if not recipe.train.predicts_tokens:
        build.remove_dropout(model)
    objective = _around(model, recipe, reader, dtype, group.device)
    copy = None
    if recipe.train.has_reference and not lora:
        start = weights.first_weights(config, recipe.model, recipe.seed, parallel.take_block)
        copy = OnPassages(start.requires_grad_(False), dtype)
    group.wait_for_all("made")

    parallel.take(objective)
    objective.train()
    # Blank weights show nothing of the resets, which were examined when the run began.
    objective.examine(Resets() if resuming else recipe.data.resets)
    if copy:
        parallel.take_frozen(copy)
        copy.examine()
    if isinstance(objective, Dpo | Kto | Grpo) and recipe.train.has_reference:
        assert reader
        objective.refer_to(Scorer(copy) if copy else _without_adapter(objective), reader.example_rows)
    if lora or copy:
        objective.kept[FROZEN_SUM] = _frozen_sum(copy or objective, parallel)
    return objective


def _around(
    model: Any, recipe: Recipe, reader: BatchReader | None, dtype: torch.dtype, device: torch.device
) -> Objective:
    train = recipe.train
    match train.objective:
        case "pretrain":
            return NextToken(model, dtype)
        case "sft":
            return Sft(model, dtype)
        case "dpo":
            return Dpo(model, dtype, train.dpo)
        case "kto":
            return Kto(model, dtype, train.kto, recipe.data.sequence_length)
        case "reward":
            return RewardModel(model, dtype, train.reward.centering)
        case "grpo":
            assert reader
            trust, tokenizer = recipe.model.trust_remote_code, reader.tokenizer
            judges = {name: judge_of(one, device, dtype, trust) for name, one in train.grpo.rewards.items()}
            decode = reference(tokenizer, reader.tokens_folder).decode
            vocabulary = Vocabulary(decode, build.stop_ids(model, tokenizer.stop_ids))
            return Grpo(model, dtype, train.grpo, judges, vocabulary, recipe.seed)


def _without_adapter(policy: OnPassages) -> Scorer:
    from rayapp.models.lora import adapter_off

    return Scorer(policy, functools.partial(adapter_off, policy.model))


def _frozen_sum(module: torch.nn.Module, parallel: Replicated) -> torch.Tensor:
    frozen = (local(weight) for weight in module.parameters() if not weight.requires_grad)
    return parallel.group.shards.add_up(frozen_sum(frozen)).cpu()
