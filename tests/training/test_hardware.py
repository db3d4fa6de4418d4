"""What is decided by a card's name and number, which needs no card."""

import pytest
import torch

from rayapp.errors import UnfitNode
from rayapp.training import hardware

BUILD = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100"]


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((9, 0), BUILD, True),
        ((8, 9), BUILD, True),
        ((7, 0), BUILD, False),
        ((12, 0), BUILD, False),
        ((12, 0), [*BUILD, "compute_100"], True),
    ],
)
def test_a_card_that_this_torch_has_no_kernels_for_is_named(monkeypatch, capability, built, runs):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    try:
        said = hardware.require_kernels(torch.device("cuda:0"))
    except UnfitNode as error:
        said = str(error)
    assert said is None if runs else f"is sm_{capability[0]}0" in said and "Some card" in said


def test_only_a_run_in_bfloat16_uses_tf32():
    for dtype, allowed in ((torch.bfloat16, True), (torch.float32, False)):
        hardware.choose_kernels(dtype, steady_shapes=True)
        assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (allowed, allowed)
