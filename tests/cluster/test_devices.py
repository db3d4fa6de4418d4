from types import SimpleNamespace

import pynvml
import pytest

from rayapp import UserError
from rayapp.cluster.devices import choose_gpus, visible_gpus
from rayapp.recipe.cluster import Cluster
from rayapp.training.cards import card_found

USED_GIB = [70, 0.6, 30, 0.4, 0.5]


@pytest.fixture
def chosen(monkeypatch):
    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(USED_GIB),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda index: f"GPU-{index}abc-def",
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(used=USED_GIB[index] * 2**30),
    }.items():
        monkeypatch.setattr(pynvml, name, answer)

    def choose(visible, **settings):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return ",".join(gpu.name for gpu in choose_gpus(Cluster(**settings), visible_gpus()))

    return choose


@pytest.mark.parametrize(
    ("visible", "settings", "expected"),
    [
        (None, {}, "3,4,1"),
        (None, {"workers": 2}, "3,4"),
        (None, {"workers": 4}, "3,4,1,2"),
        (None, {"workers": [1, 5]}, "3,4,1"),
        (None, {"devices": [0, 1]}, "1,0"),
        (None, {"devices": "0,2", "workers": 1}, "2"),
        (None, {"accelerator": "cpu"}, ""),
        ("0, 1,2", {}, "1"),
        ("GPU-4abc,GPU-1abc-def", {}, "4,1"),
        ("1,-1,3", {}, "1"),
        ("MIG-77", {}, "MIG-77"),
        ("", {}, ""),
    ],
)
def test_the_least_used_come_first(chosen, visible, settings, expected):
    assert chosen(visible, **settings) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"Every GPU is in use \(GPU 2: 30.0 GiB, GPU 0: 70"),
        ({"devices": [1]}, "no GPU 1; it may use 0, 2"),
    ],
)
def test_refusals(chosen, settings, message):
    with pytest.raises(UserError, match=message):
        chosen("0,2", **settings)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L40S", 362),
        ("RTX A1000", None),
    ],
)
def test_peak_rates_go_by_whole_words(name, tflops):
    assert card_found(name, 1, 9).peak_flops == (tflops and tflops * 1e12)
