"""Attention over rows that are divided among workers, as in DeepSpeed-Ulysses (Jacobs et al., 2023).

An all-to-all gives each worker whole rows of some heads, and a second gives it back its span of all heads.
B: rows, H: heads, T: tokens, D: a head's width, C: context workers.
"""

import math
from typing import Any

from torch import Tensor

from rayapp.models.autocast import in_compute_type
from rayapp.models.patching import ModuleView
from rayapp.objectives.collectives import ProcessGroup


def to_whole_rows(query: Tensor, key: Tensor, value: Tensor, group: ProcessGroup) -> list[Tensor]:
    """Takes and returns BHTD. Key-value heads that do not divide among the workers are repeated."""
    if (repeats := math.lcm(key.shape[1], group.size) // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    whole = []
    for span_BHTD in (query, key, value):
        sent_CBTHD = in_compute_type(span_BHTD).unflatten(1, (group.size, -1)).permute(1, 0, 3, 2, 4)
        whole.append(group.all_to_all(sent_CBTHD).transpose(0, 1).flatten(1, 2).transpose(1, 2))
    return whole


def to_spans(output_BTHD: Tensor, group: ProcessGroup) -> Tensor:
    sent_CBTHD = output_BTHD.unflatten(1, (group.size, -1)).transpose(0, 1)
    return group.all_to_all(sent_CBTHD).permute(1, 2, 0, 3, 4).flatten(2, 3)


def own_heads(module: Any, query_BHTD: Tensor, key_BHTD: Tensor, group: ProcessGroup) -> ModuleView:
    """An attention module as its attention function must see it on a worker with some of the heads."""
    own: dict[str, Any] = {"num_key_value_groups": query_BHTD.shape[1] // key_BHTD.shape[1]}
    if isinstance(sinks_H := getattr(module, "sinks", None), Tensor):
        own["sinks"] = group.own_part(sinks_H, 0)
    return ModuleView(module, own)
