"""Perplexity and int8 generation on the device, beside float32 on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rayapp
from benchmarks.gpu.bench import Bench, Check, Result
from benchmarks.gpu.comparing import FLOAT32

# A mean over many tokens, with no training in which errors could grow.
_BFLOAT16_LOSS_GAP = 0.01
_INT8_LOGIT_GAP = 0.03
_PROMPTS, _NEW_TOKENS = 3, 16


def perplexity(bench: Bench, result: Result) -> None:
    path = bench.write_records("scored", [{"text": text} for text in bench.passages[:128]])
    expected = bench.worker.call(_loss, bench.base_model, path, "cpu", "float32")
    for precision, allowed in (("float32", FLOAT32.loss), ("bfloat16", _BFLOAT16_LOSS_GAP)):
        loss = bench.worker.call(_loss, bench.base_model, path, "cpu" if bench.toy else "gpu", precision)
        gap = abs(loss - expected)
        result.report(f"{precision}: loss {loss:.4f}, gap {gap:.1e}", **{f"{precision}_loss_gap": gap})
        result.require(gap <= allowed, f"In {precision} the loss is over {allowed} from the CPU's.")


def int8(bench: Bench, result: Result) -> None:
    """By its logits, since rounding may change a sampled token and all that follow."""
    prompts = bench.passages[:_PROMPTS]
    devices, gap, text = bench.worker.call(_generate, bench.base_model, str(bench.folder / "int8"), prompts)
    result.report(
        f"on {', '.join(devices)}, logits off by {gap:.1e} of their spread: {text!r:.60}",
        devices=devices,
        logit_gap=gap,
        text=text,
    )
    result.require(devices == ["cpu" if bench.toy else "cuda"], "It ran on another device.")
    result.require(gap <= _INT8_LOGIT_GAP, f"Its logits are off by over {_INT8_LOGIT_GAP:.0%}.")
    result.require(bool(text), "It wrote nothing.")


def _loss(model: str, path: str, accelerator: str, precision: str) -> float:
    scores = rayapp.eval_perplexity(model, path, accelerator=accelerator, local=True, precision=precision)
    return scores[0].scores["loss"]


def _generate(run_folder: str, int8_folder: str, prompts: list[str]) -> tuple[list[str], float, str]:
    """Where it ran, how far its logits were from the unquantized model's on the same tokens, and its text."""
    import torch
    from transformers import AutoModelForCausalLM

    rayapp.quantize(run_folder, int8_folder, local=True)
    original, devices, gaps, texts = (
        AutoModelForCausalLM.from_pretrained(f"{run_folder}/model"),
        set(),
        [],
        [],
    )
    for prompt in prompts:
        with _forward_passes(type(original)) as passes:
            texts.append(rayapp.generate(int8_folder, prompt, max_new_tokens=_NEW_TOKENS))
        devices |= {logits_V.device.type for _, logits_V in passes}
        found_NV = torch.stack([logits_V for _, logits_V in passes]).float().cpu()
        with torch.no_grad():
            expected_NV = original(torch.cat([ids for ids, _ in passes], 1).cpu()).logits[0, -len(passes) :]
        gaps.append((found_NV - expected_NV).square().mean().sqrt() / expected_NV.std(1).mean())
    return sorted(devices), float(torch.stack(gaps).max()), max(texts, key=len)


@contextmanager
def _forward_passes(kind: type) -> Iterator[list[tuple[Any, Any]]]:
    """The ids that each pass of such a model is given, and its last logits."""
    from torch.nn.modules.module import register_module_forward_hook

    passes = []

    def keep(module: Any, arguments: Any, options: dict[str, Any], output: Any) -> None:
        if isinstance(module, kind) and len(options["input_ids"]) == 1:  # Loading tries it on two rows.
            passes.append((options["input_ids"], output.logits[0, -1].clone()))

    with register_module_forward_hook(keep, with_kwargs=True):
        yield passes


CHECKS: dict[str, Check] = {"perplexity": perplexity, "int8": int8}
