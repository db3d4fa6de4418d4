"""Post-training, on examples cut from the text. The rejected side of a pair is the chosen one backwards."""

import functools
from importlib.util import find_spec
from statistics import fmean
from typing import Any

from benchmarks.gpu.bench import Bench, Check, Result, Settings
from benchmarks.gpu.comparing import check_fast, require_varlen, train_fast

_MOST_FIRST_KL = 1e-3


def tuned(bench: Bench, result: Result, objective: str, more: Settings) -> None:
    require_varlen(bench, result, check_fast(bench, result, tuning_settings(bench, objective) | more))


def lora(bench: Bench, result: Result) -> None:
    """With DPO, whose reference is then the model without its adapter."""
    if not find_spec("peft"):
        result.skipped = True
        result.report("peft is not installed: pip install peft")
        return
    tuned(bench, result, "dpo", {"model.lora": True, "train.learning_rate": 3e-4})


def grpo(bench: Bench, result: Result) -> None:
    """Rounding changes which tokens are sampled, so the runs part ways. They must learn about as much."""
    settings = tuning_settings(bench, "grpo") | {
        "train.learning_rate": 1e-3,
        "train.grpo": {
            "max_new_tokens": 8,
            "beta": 0.01,
            "rewards": {"even": {"function": f"{__name__}:share_of_even_characters"}},
        },
    }
    run = train_fast(bench, result, settings)
    require_varlen(bench, result, run)
    rewards, expected = run.curve("reward"), bench.reference(settings).curve("reward")
    gain, expected_gain = (fmean(curve[-3:]) - expected[0] for curve in (rewards, expected))
    first_kl = run.curve("kl")[0]
    result.report(
        f"the reward rises by {gain:.3f}, in float32 by {expected_gain:.3f}; first KL {first_kl:.1e}",
        rewards=rewards,
        reference_rewards=expected,
        first_kl=first_kl,
    )
    result.require(abs(gain - expected_gain) < expected_gain / 2, "It does not learn as the reference does.")
    result.require(first_kl <= _MOST_FIRST_KL, "Before any update, the policy differs from its frozen copy.")


def share_of_even_characters(completion: str, record: dict[str, Any]) -> float:
    """By code point. It is about a half in any language, and easy to raise."""
    return sum(ord(character) % 2 == 0 for character in completion) / max(1, len(completion))


def tuning_settings(bench: Bench, objective: str) -> Settings:
    records = [_record(text, objective) for text in bench.passages if text[len(text) // 3 :].strip()]
    return bench.from_base_model | {
        "data.sources.text.path": bench.write_records(objective, records),
        "train.objective": objective,
        "train.batch_size": 8,
    }


def _record(text: str, objective: str) -> dict[str, str]:
    prompt, rest = f">{text[: len(text) // 3]}", text[len(text) // 3 :]
    # SFT learns to write backwards, which the base model has not seen.
    sides = {"sft": {"completion": rest[::-1]}, "grpo": {}}
    return {"prompt": prompt} | sides.get(objective, {"chosen": rest, "rejected": rest[::-1]})


CHECKS: dict[str, Check] = {
    "sft": functools.partial(tuned, objective="sft", more={}),
    "dpo": functools.partial(tuned, objective="dpo", more={"train.learning_rate": 5e-5}),
    "reward": functools.partial(tuned, objective="reward", more={"train.learning_rate": 3e-4}),
    "grpo": grpo,
    "lora": lora,
}
