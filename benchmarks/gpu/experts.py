"""Mixtures of experts, with each way of balancing them."""

import functools
from statistics import fmean
from typing import Any

from benchmarks.gpu.bench import LAYERS, Bench, Check, Result, Settings
from benchmarks.gpu.comparing import check_fast


def mixture(dense: dict[str, Any], model_type: str) -> dict[str, Any]:
    """Of the dense model's shape, with two of eight experts for a token."""
    width = dense["hidden_size"]
    experts = {
        "qwen3_moe": {"num_experts": 8},
        "glm4_moe": {"n_routed_experts": 8, "first_k_dense_replace": 0},
    }[model_type]
    return (
        dense
        | experts
        | {
            "model_type": model_type,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": width,
            "head_dim": width // dense["num_attention_heads"],
        }
    )


def balanced(bench: Bench, result: Result, model_type: str, balancing: Settings) -> None:
    """Balancing hardly moves the loss, so the loads are compared too, with those of a run without it."""
    settings = {"model.architecture": mixture(bench.small_model, model_type)}
    run = check_fast(bench, result, settings | balancing)
    products = run.operators["aten::_grouped_mm"]
    result.require(products >= LAYERS, "The experts did not run as grouped products.")
    unbalanced = bench.reference(settings | {"train.expert_balancing": "none"})
    found, expected, without = (
        fmean(one.curve("expert_imbalance")[len(one.steps) // 2 :])
        for one in (run, bench.reference(settings | balancing), unbalanced)
    )
    result.report(
        f"expert_imbalance {found:.2f}, in float32 {expected:.2f}, without balancing {without:.2f}",
        expert_imbalance={"found": found, "reference": expected, "unbalanced": without},
        grouped_products=products,
    )
    result.require(
        abs(found - expected) < (without - expected) / 2, "It does not balance as the reference does."
    )


# Far stronger than the defaults, to show within a few steps.
_BY_LOSS = {"train.expert_balancing": "loss", "train.expert_loss_weight": 0.2}
_BY_BIAS = {"train.expert_balancing": "bias", "train.expert_bias_rate": 0.005}
CHECKS: dict[str, Check] = {
    "loss": functools.partial(balanced, model_type="qwen3_moe", balancing=_BY_LOSS),
    "bias": functools.partial(balanced, model_type="glm4_moe", balancing=_BY_BIAS),
}
