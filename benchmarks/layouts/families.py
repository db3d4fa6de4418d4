"""Takes two steps with a tiny model of every family that has a plan, on one worker and divided over two."""

import argparse
import functools
from collections import defaultdict
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.layouts.workers import on_workers, recipe_for, take_step, trainer_for
from rayapp.errors import UserError
from rayapp.models import build
from rayapp.models.config import load_config
from rayapp.training.group import WorkerGroup

TOLERANCE, MOST_PARAMETERS = 1e-4, 3e6
SMALL = {
    **dict.fromkeys(["hidden_size", "intermediate_size"], 64),
    **dict.fromkeys(["num_hidden_layers", "num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_attention_heads", "num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(
        ["kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"], 16
    ),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "pad_token_id"], 1),
    "initializer_range": 0.1,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("types", nargs="*", help="by default, all that have a plan")


def main(options: argparse.Namespace) -> None:
    planned = (name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if _has_plan(CONFIG_MAPPING[name]))
    on_workers(2, functools.partial(_compare, options.types or list(planned)))


def _has_plan(config: Any) -> bool:
    return any(getattr(config, f"base_model_{kind}_plan", None) for kind in ("tp", "ep"))


def _compare(types: list[str], group: WorkerGroup) -> None:
    found = defaultdict(list)
    for name in types:
        try:
            expected = _steps(architecture := _small(name), {}, WorkerGroup())
        except Exception:
            found["could not be made so small"].append(name)
            continue
        for kind in ("tensor", "context", "expert"):
            try:
                if _agree(_steps(architecture, {f"cluster.{kind}_parallel": 2}, group), expected):
                    outcome = "agrees"
                else:  # A router that draws random numbers depends on how the rows are divided.
                    outcome = (
                        "DIFFERS"
                        if _agree(_steps(architecture, {}, group), expected)
                        else "differs under ddp too"
                    )
            except UserError:
                outcome = "is refused"
            except Exception as error:
                outcome = f"FAILS with {error!r:.80}"
            found[f"{kind}: {outcome}"].append(name)
            if group.rank == 0:
                print(f"{name}, {kind}: {outcome}", flush=True)
    for outcome, names in sorted(found.items()) if group.rank == 0 else ():
        print(f"{outcome} ({len(names)}): {' '.join(names)}", flush=True)
    if any("DIFFER" in outcome or "FAIL" in outcome for outcome in found):
        raise SystemExit(1)


def _agree(values: list[float], expected: list[float]) -> bool:
    return all(abs(one / other - 1) < TOLERANCE for one, other in zip(values, expected, strict=True))


def _small(name: str) -> dict[str, Any]:
    defaults = CONFIG_MAPPING[name]()
    architecture = {"model_type": name} | {
        key: value for key, value in SMALL.items() if hasattr(defaults, key)
    }
    if hasattr(defaults, "kv_lora_rank"):
        architecture["num_key_value_heads"] = SMALL["num_attention_heads"]
    architecture |= {
        key: 0.0 for key, value in defaults.to_dict().items() if "drop" in key and type(value) is float
    }
    recipe = recipe_for(architecture, 24, {})
    if build.create(load_config(recipe), recipe.model, "meta").num_parameters() > MOST_PARAMETERS:
        raise ValueError("It has sizes under other names.")
    return architecture


def _steps(architecture: dict[str, Any], overrides: dict[str, Any], group: WorkerGroup) -> list[float]:
    recipe = recipe_for(architecture, 24, overrides)
    trainer = trainer_for(recipe, group)
    steps = [take_step(trainer, recipe, step) for step in (1, 2)]
    return [value for one in steps for value in (one.loss, one.grad_norm)]
