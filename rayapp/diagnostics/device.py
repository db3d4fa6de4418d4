"""Tests one worker's device: its software, a matrix product, and a few training steps."""

import time
from collections.abc import Callable

import numpy as np
import pynvml
import torch

from rayapp.data.order.batches import Batch
from rayapp.diagnostics.reports import WorkerReport
from rayapp.models import build
from rayapp.models.config import load_config
from rayapp.recipe import load_recipe
from rayapp.training import hardware
from rayapp.training.group import WorkerGroup
from rayapp.training.setup import set_up

_MATMUL_SECONDS, _MATMUL_TOLERANCE = 2, 0.01
_STEPS, _ROWS, _LENGTH, _DOCUMENT, _VOCABULARY = 6, 4, 128, 50, 256
_LLAMA = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": _VOCABULARY,
}
# bfloat16 keeps 8 bits. The loss falls by about 1 in these steps.
_MAX_LOSS_GAP = 0.03


def describe(device: torch.device, report: WorkerReport) -> None:
    if not (card := hardware.card_of(device)):
        report.hardware = f"{torch.get_num_threads()} core{'s' * (torch.get_num_threads() > 1)}"
        return
    report.hardware, report.peak_flops = card.name, card.peak_flops
    report.versions["cuda"] = str(torch.version.cuda)
    report.versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    pynvml.nvmlInit()
    report.versions["driver"] = pynvml.nvmlSystemGetDriverVersion()
    pynvml.nvmlShutdown()


def time_matmul(device: torch.device, report: WorkerReport) -> None:
    """Uses random numbers, on which a card draws more power and runs slower than on zeros."""
    on_cpu = device.type == "cpu"
    size, dtype = (1024, torch.float32) if on_cpu else (8192, hardware.compute_dtype("auto", device))
    hardware.choose_kernels(dtype, steady_shapes=True)
    left, right = torch.randn(2, size, size, device=device).to(dtype)
    expected = left[:: size // 64].cpu().double() @ right.cpu().double()
    error = float(((left @ right)[:: size // 64].cpu() - expected).norm() / expected.norm())
    if not error <= _MATMUL_TOLERANCE:
        report.problems.append(f"A matrix product is wrong, by {error:.1%}.")
    rates, repeats, deadline = list[float](), 1 if on_cpu else 20, time.perf_counter() + _MATMUL_SECONDS
    while len(rates) < 3 or time.perf_counter() < deadline:
        began = time.perf_counter()
        for _ in range(repeats):
            product = left @ right
        product[0, 0].item()
        rates.append(repeats * 2 * size**3 / (time.perf_counter() - began))
    # A card that throttles is quick at first. A CPU is only ever slowed by other processes.
    report.flops = max(rates) if on_cpu else float(np.median(rates))


def compare_steps(device: torch.device, report: WorkerReport) -> None:
    """Compares compiled training steps on the device with eager float32 steps on the CPU."""
    card, notes = hardware.card_of(device), list[str]()
    precision = "float32" if card and not card.bfloat16 else "bfloat16"
    expected = _losses(torch.device("cpu"), report.warnings.append, precision="float32", compile=False)
    optimized = {"precision": precision, "compile": True, "activation_checkpointing": "selective"}
    found = _losses(device, notes.append, **optimized)
    report.warnings += [note.removeprefix("Warning: ") for note in notes]
    report.compiles = not any("eagerly" in note for note in notes)
    report.loss_gap = gap = float(np.abs(np.subtract(found, expected)).max())
    if not gap <= _MAX_LOSS_GAP:
        report.problems.append(f"Its losses in {precision} are wrong: {gap:.3g} from those in float32.")


def _losses(device: torch.device, note: Callable[[str], None], **train: object) -> list[float]:
    """Trains a small Llama to count, with isolated documents, and returns each step's loss."""
    data = {"sources": {"none": "none"}, "sequence_length": _LENGTH, "isolate_documents": True}
    train = {"optimizer": "adamw", "batch_size": _ROWS, **train}
    recipe = load_recipe({"model": {"architecture": _LLAMA}, "data": data, "train": train})
    build.silence_transformers()
    trainer = set_up(recipe, load_config(recipe), None, WorkerGroup(device=device), _ROWS, None, note).trainer
    positions_BT = np.tile(np.arange(_LENGTH) % _DOCUMENT, (_ROWS, 1))
    ids_BT = positions_BT + np.arange(_ROWS)[:, None]
    batch = Batch(0, ids_BT, positions_BT > 0, np.full(_ROWS, _LENGTH), positions_BT)
    return [trainer.step(step, batch, 1e-3, list).loss for step in range(1, _STEPS + 1)]
