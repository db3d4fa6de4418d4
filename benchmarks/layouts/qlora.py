"""Fine-tunes a model with LoRA and with QLoRA on the same batches, and compares their held-out losses."""

import argparse
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import rayapp
from rayapp.models import build
from rayapp.models.quantized_base import quantized_weights
from rayapp.training import attempt
from rayapp.training.setup import Setup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="of instructions or conversations")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--kinds", nargs="+", default=["nf4"], choices=["nf4", "int8"])


def main(options: argparse.Namespace) -> None:
    held, real = list[int](), attempt.set_up

    def set_up(*arguments: Any) -> Setup:
        setup = real(*arguments)
        frozen = (
            one for block in build.blocks(setup.model) for one in block.parameters() if not one.requires_grad
        )
        held.append(
            sum(one.nbytes if one in quantized_weights(setup.model) else 2 * one.numel() for one in frozen)
        )
        return setup

    with tempfile.TemporaryDirectory() as folder, patch.object(attempt, "set_up", set_up):
        recipe = {
            "storage": folder,
            "model": {"pretrained": options.model, "lora": True},
            "data": {
                "chat_template": "chatml",
                "sequence_length": 256,
                "split": "95,5,0",
                "sources": {"all": str(options.file)},
            },
            "train": {
                "objective": "sft",
                "steps": options.steps,
                "batch_size": 2,
                "learning_rate": 1e-3,
                "eval_rows": 16,
            },
        }
        plain = rayapp.train(recipe, {"name": "lora"}, local=True)
        print(f"LoRA: held-out loss {plain.initial_validation_loss:.4f} to {plain.validation_loss:.4f}")
        for kind in options.kinds:
            run = rayapp.train(recipe, {"name": kind, "model.quantization": kind}, local=True)
            again = {"name": f"{kind}-merged", "model.pretrained": run.folder, "train.steps": 1}
            size = held[-1] / held[0]
            merged = rayapp.train(recipe, again, local=True).initial_validation_loss
            print(
                f"{kind}: held-out loss {run.initial_validation_loss:.4f} to {run.validation_loss:.4f} "
                f"({run.validation_loss / plain.validation_loss - 1:+.1%}), and {merged:.4f} once merged "
                f"({merged / plain.validation_loss - 1:+.1%}); blocks in {size:.1%} of their bytes in bfloat16"
            )
