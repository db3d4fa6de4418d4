"""The log-likelihood of the last tokens of many sequences. A prefix that several share goes through the model once.

Q: the tokens of one forward pass, K: those and the cached ones, S: scored tokens, V: vocabulary.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from rayapp.generation.decoding import forward, padded_right
from rayapp.generation.prefix_tree import PrefixTree
from rayapp.models.config import context_length
from rayapp.models.positions import ScaledRotary, max_shared_row_length, sparse_attention_top_k
from rayapp.runs.activity import mark_progress

# A tree's attention is computed over all pairs of a pass's tokens, so longer passes waste more of it.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 384, 4096
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 8192
_MASKED_LAYERS = {"full_attention", "sliding_attention"}
_FLOAT32_ROUNDING, _BFLOAT16_ROUNDING = 1e-4, 3e-2


class Scored(NamedTuple):
    ids: np.ndarray
    scored: int
    """How many of its last tokens are scored."""


class Likelihoods:
    def __init__(self, model: Any) -> None:
        self._model, self._rotary, self._config = model, ScaledRotary(model), model.config.get_text_config()
        self._on_cpu = model.device.type == "cpu"
        self._layer_types = set(getattr(self._config, "layer_types", None) or ())
        # Some models look at a token's column in place of its position: GPT-Neo for its window, and some for their mask.
        eager = self._config._attn_implementation == "eager" and context_length(model.config)[1]
        by_column = getattr(self._config, "window_size", None), eager
        self._most_columns = min([max_shared_row_length(model.config, masked=True), *filter(None, by_column)])

    @torch.inference_mode()
    def __call__(self, sequences: Sequence[Scored]) -> list[tuple[float, bool]]:
        """Each one's summed log-probability, and whether greedy decoding would give its scored tokens."""
        results = [(0.0, True)] * len(sequences)
        wanted = [number for number, one in enumerate(sequences) if one.scored]
        for in_tree, score in (True, self._in_tree), (False, self._in_rows):
            numbers = [
                number for number in wanted if (len(sequences[number].ids) <= self.shared_length) == in_tree
            ]
            for number, result in zip(
                numbers, score([sequences[one] for one in numbers]) if numbers else (), strict=True
            ):
                results[number] = result
        return results

    @functools.cached_property
    @torch.inference_mode()
    def shared_length(self) -> int:
        """The longest sequence that has the same logits in a tree as alone. 0 for a model that cannot share a row."""
        parameters = inspect.signature(type(self._model).forward).parameters
        if "position_ids" not in parameters or not self._layer_types <= {
            *_MASKED_LAYERS,
            "chunked_attention",
        }:
            return 0
        # Without layer types, the config does not say which layers have the window.
        window = None if self._layer_types else getattr(self._config, "sliding_window", None)
        longest = min(window or sys.maxsize, self._rotary.short_length, self._most_columns * 3 // 4)
        return longest if longest >= 8 and self._tree_is_exact(min(24, longest)) else 0

    def _tree_is_exact(self, length: int) -> bool:
        """Long siblings show a model that goes by columns, and short passes one that cannot use the cache."""
        ids = np.random.default_rng(0).integers(1, min(200, self._config.vocab_size), (3, length))
        ids[:, :3], ids[:, 3] = ids[0, :3], [1, 2, 3]
        tree = PrefixTree(list(ids))
        try:
            passes = self._passes(tree, np.ones(len(tree), bool), length + 5)
            found = torch.cat([logits for _, logits in passes])[tree.paths[-1]].float()
        except Exception:  # Each such model fails in its own way.
            return False
        alone = forward(self._model, ids[-1:], use_cache=False).logits[0].float()
        rounding = _FLOAT32_ROUNDING if self._model.dtype == torch.float32 else _BFLOAT16_ROUNDING
        return bool((found - alone).abs().max() <= rounding * alone.abs().max())

    def _in_tree(self, sequences: list[Scored]) -> list[tuple[float, bool]]:
        tree = PrefixTree([one.ids[:-1] for one in sequences])
        nodes_S = np.concatenate(
            [path[-one.scored :] for path, one in zip(tree.paths, sequences, strict=True)]
        )
        targets_S = np.concatenate([one.ids[-one.scored :] for one in sequences])
        order_S, wanted_N = np.argsort(nodes_S), np.isin(np.arange(len(tree)), nodes_S)
        log_probs_S, greedy_S, ordered_S = (
            np.empty(len(nodes_S)),
            np.empty(len(nodes_S), bool),
            nodes_S[order_S],
        )
        for nodes, logits in self._passes(
            tree, wanted_N, _CPU_PASS_TOKENS if self._on_cpu else _GPU_PASS_TOKENS
        ):
            own = order_S[slice(*np.searchsorted(ordered_S, [nodes[0], nodes[-1] + 1]))]
            log_probs_S[own], greedy_S[own] = _picked(
                logits, np.searchsorted(nodes, nodes_S[own]), targets_S[own]
            )
        starts = np.cumsum([0, *(one.scored for one in sequences[:-1])])
        sums, greedy = np.add.reduceat(log_probs_S, starts), np.logical_and.reduceat(greedy_S, starts)
        return list(zip(sums.tolist(), greedy.tolist(), strict=True))

    def _passes(
        self, tree: PrefixTree, wanted_N: np.ndarray, pass_tokens: int
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yields wanted nodes and their logits. Between passes, the cache keeps only the next node's ancestors."""
        model, cache, cached, start = self._model, DynamicCache(), np.empty(0, np.int64), 0
        while start < len(tree):
            end = min(len(tree), start + min(pass_tokens, self._most_columns - len(cached)))
            nodes_Q = np.arange(start, end)
            nodes_K, wanted = np.concatenate([cached, nodes_Q]), np.flatnonzero(wanted_N[nodes_Q])
            logits = forward(
                model,
                tree.ids_N[None, nodes_Q],
                attention_mask=self._mask(tree, nodes_Q, nodes_K),
                position_ids=torch.from_numpy(tree.positions_N[None, nodes_Q]).to(model.device),
                cache=cache,
                use_cache=True,
                logits_to_keep=torch.from_numpy(wanted if len(wanted) else np.zeros(1, np.int64)),
            ).logits[0]
            mark_progress()
            if len(wanted):
                yield nodes_Q[wanted], logits if len(logits) == len(wanted) else logits[wanted]
            if not cache.get_seq_length():
                raise ValueError("The model does not fill the cache.")
            ancestors = np.flatnonzero(tree.ends_N[nodes_K] > end)
            cache, cached, start = _columns_of(cache, ancestors), nodes_K[ancestors], end

    def _mask(self, tree: PrefixTree, nodes_Q: np.ndarray, nodes_K: np.ndarray) -> Any:
        device, dtype = self._model.device, self._model.dtype
        queries, keys, ends, own, theirs = (
            torch.from_numpy(one).to(device)
            for one in (
                nodes_Q[:, None],
                nodes_K,
                tree.ends_N[nodes_K],
                tree.positions_N[nodes_Q, None],
                tree.positions_N[nodes_K],
            )
        )

        def additive(sees_QK: Tensor) -> Tensor:
            return torch.zeros_like(sees_QK, dtype=dtype).masked_fill_(~sees_QK, torch.finfo(dtype).min)[
                None, None
            ]

        sees_QK = (keys <= queries) & (queries < ends)
        if "sliding_attention" not in self._layer_types:
            return additive(sees_QK)
        near_QK = own - theirs < self._config.sliding_window
        return {"full_attention": additive(sees_QK), "sliding_attention": additive(sees_QK & near_QK)}

    def _in_rows(self, sequences: list[Scored]) -> list[tuple[float, bool]]:
        """Padded rows of similar length. Choices of one token share their row."""
        by_input: dict[bytes, list[int]] = {}
        for number in sorted(range(len(sequences)), key=lambda number: -len(sequences[number].ids)):
            by_input.setdefault(sequences[number].ids[:-1].tobytes(), []).append(number)
        rows, results = list(by_input.values()), [(0.0, True)] * len(sequences)
        while rows:
            width = len(sequences[rows[0][0]].ids) - 1
            tokens = _CPU_BATCH_TOKENS if self._on_cpu else _GPU_BATCH_TOKENS
            size = 1 if width > sparse_attention_top_k(self._model.config) else max(1, tokens // width)
            batch, rows = rows[:size], rows[size:]
            inputs = [sequences[numbers[0]].ids[:-1] for numbers in batch]
            first = min(
                len(sequences[one].ids) - 1 - sequences[one].scored for numbers in batch for one in numbers
            )
            # No token sees the padding that follows it.
            with self._rotary.of(np.broadcast_to([[len(one)] for one in inputs], (len(batch), width))):
                logits = forward(
                    self._model, padded_right(inputs), use_cache=False, logits_to_keep=width - first
                ).logits
            mark_progress()
            for numbers, own, row_logits in zip(batch, inputs, logits, strict=True):
                end = len(own) - (width - len(row_logits))
                for number, (ids, count) in ((one, sequences[one]) for one in numbers):
                    log_probs, greedy = _picked(row_logits[end - count : end], np.arange(count), ids[-count:])
                    results[number] = float(log_probs.sum(dtype=np.float64)), bool(greedy.all())
        return results


def _columns_of(cache: DynamicCache, columns: np.ndarray) -> DynamicCache:
    kept, index = DynamicCache(), torch.from_numpy(columns)  # Without a config, no layer has a window.
    for number, layer in enumerate(cache.layers if len(columns) else ()):
        if layer.is_initialized:
            kept.update(layer.keys[:, :, index], layer.values[:, :, index], number)
    return kept


def _picked(logits: Tensor, rows_S: np.ndarray, targets_S: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log-probability of each target in its row of logits, and whether it is the likeliest there."""
    rows, targets = (torch.from_numpy(one.astype(np.int64)).to(logits.device) for one in (rows_S, targets_S))
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    return log_probs[rows, targets].cpu().numpy(), (logits.argmax(-1)[rows] == targets).cpu().numpy()
