"""Run a command as a user would, and watch its time and memory from outside."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import yaml


@dataclass
class Measured:
    seconds: float = 0.0
    lines: list[tuple[float, str]] = field(default_factory=list)
    """What it printed, and when."""
    peak_bytes: int = 0
    """Of all its processes together, with shared pages counted once."""

    def seconds_until(self, start: str) -> float:
        return next(when for when, line in self.lines if line.startswith(start))

    @property
    def answer(self) -> Any:
        return json.loads(next(line for _, line in reversed(self.lines) if line.startswith("{")))


def run(module: str, *arguments: object, watch_memory: bool = False, until: str | None = None) -> Measured:
    """It is killed when it prints a line that starts with `until`."""
    measured, began, reached = Measured(), time.monotonic(), False
    command = [sys.executable, "-u", "-m", module, *map(str, arguments)]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment)
        if watch_memory:
            threading.Thread(target=_watch, args=(process, measured), daemon=True).start()
        for line in process.stdout or ():
            measured.lines.append((time.monotonic() - began, line))
            if reached := bool(until and line.startswith(until)):
                process.kill()
                break
        if process.wait() and not reached:
            errors.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{errors.read()[-4000:]}")
    measured.seconds = time.monotonic() - began
    return measured


def _watch(process: subprocess.Popen[str], measured: Measured) -> None:
    while process.returncode is None:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            total = sum(one.memory_full_info().pss for one in [root, *root.children(recursive=True)])
            measured.peak_bytes = max(measured.peak_bytes, total)
        time.sleep(0.5)


class WorkerPeak(threading.Thread):
    """The kernel's record of the Ray Train worker's peak resident memory, checkpoint and export included."""

    bytes = 0

    def run(self) -> None:
        while True:
            time.sleep(0.5)
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, OSError, IndexError):
                    if child.name().startswith("ray::RayTrain"):
                        peak_kib = Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                        self.bytes = max(self.bytes, int(peak_kib) * 1024)


def write_recipe(folder: Path, **recipe: Any) -> Path:
    path = folder / "benchmark.yaml"
    path.write_text(yaml.safe_dump({"storage": str(folder / "runs"), **recipe}))
    return path


def read_metrics(run_folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run_folder / "metrics.jsonl").read_text().splitlines()]


def llama(width: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    }


def report(name: str, values: Sequence[float], digits: int = 2) -> float:
    median = statistics.median(values)
    print(
        f"{name}: {median:,.{digits}f}  ({', '.join(f'{value:,.{digits}f}' for value in values)})", flush=True
    )
    return median
