"""Kahneman-Tversky optimization (Ethayarajh et al., 2024): each reply is desirable or not. R: rows."""

import itertools
from collections import defaultdict

import numpy as np
import torch
import xxhash
from torch import Tensor

from rayapp.data.order.batches import BatchReader
from rayapp.data.order.example_batches import ExampleBatch, ExampleRow
from rayapp.data.shards.corpus import Rows
from rayapp.data.shards.sequences import TokenSequence
from rayapp.objectives.base import PAIR_METRICS, Collectives, MicroBatching, StepPlan
from rayapp.objectives.reference import ScoreCache, Scorer
from rayapp.objectives.sequences import SequenceObjective
from rayapp.recipe import Recipe, objective_settings


class Kto(SequenceObjective):
    METRICS = (*PAIR_METRICS, "kl", "pair_accuracy")
    _settings: objective_settings.Kto

    def prepare(self, recipe: Recipe, reader: BatchReader) -> None:
        self._length = recipe.data.sequence_length

    def use_reference(self, reference: Scorer, sources: dict[str, Rows]) -> None:
        self.reference, self._cache = reference, ScoreCache(reference, sources, sides=1)
        self.extra_state |= self._cache.tensors

    def plan(self, batch: ExampleBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        baseline = self._baseline(batch, micro_batching)
        scored = self._cache.attach(batch.rows, micro_batching)
        rows = [row.with_metadata(baseline=baseline) for row in scored]
        if step:
            return StepPlan(self.parts(batch.first_row, rows, micro_batching), len(rows), batch.tokens)
        # A validation scores its rows here, since the two replies to a prompt may be on different workers.
        log_probs_R = np.ravel(Scorer(self).log_probs(rows, micro_batching))
        self._compare_pairs(rows, log_probs_R, micro_batching.workers)
        loss = self._loss(ExampleBatch(batch.first_row, rows), self.tensor(log_probs_R))
        return StepPlan([], len(rows), batch.tokens, float(loss))

    def forward(self, part: ExampleBatch) -> Tensor:
        return self._loss(part, self.log_probs(part.sequences))

    def _loss(self, part: ExampleBatch, log_probs_R: Tensor) -> Tensor:
        settings = self._settings
        reference_R, baseline_R, label_R = (
            self.tensor([row.metadata[key] for row in part.rows]).flatten()
            for key in ("reference", "baseline", "label")
        )
        log_ratio_R, desirable_R = log_probs_R - reference_R, label_R > 0
        margin_R = (log_ratio_R - baseline_R) * torch.where(desirable_R, 1, -1)
        reward_R = settings.beta * log_ratio_R.detach()
        labels_R = np.array([row.metadata["label"] for row in part.rows]) > 0
        self.metrics.add(
            accuracy=margin_R > 0,
            # Found on the host: selecting by a mask would make a GPU wait.
            chosen_reward=reward_R[self._on_device(np.flatnonzero(labels_R))],
            rejected_reward=reward_R[self._on_device(np.flatnonzero(~labels_R))],
            kl=baseline_R,
        )
        weight_R = torch.where(desirable_R, settings.desirable_weight, settings.undesirable_weight)
        loss_R = weight_R * torch.sigmoid(-settings.beta * margin_R)
        self._add_row_losses(part, loss_R)
        return loss_R.sum()

    def _compare_pairs(self, rows: list[ExampleRow], log_probs_R: np.ndarray, workers: Collectives) -> None:
        """DPO's accuracy, on the prompts that have both a desirable reply and an undesirable one."""
        desirable, undesirable = list[tuple[int, float]](), list[tuple[int, float]]()
        for row, log_prob in zip(rows, log_probs_R, strict=True):
            (one,), log_ratio = row.sequences, log_prob - row.metadata["reference"][0]
            prompt = xxhash.xxh3_64_intdigest(one.ids[: one.prompt_length].tobytes())
            (desirable if row.metadata["label"] else undesirable).append((prompt, log_ratio))
        rivals = defaultdict(list)
        for prompt, log_ratio in itertools.chain(*workers.gather(undesirable)):
            rivals[prompt].append(log_ratio)
        self.metrics.add(
            pair_accuracy=[bool(own > other) for prompt, own in desirable for other in rivals[prompt]]
        )

    def _baseline(self, batch: ExampleBatch, micro_batching: MicroBatching) -> float:
        """KTO's KL estimate: the mean log-ratio on each prompt paired with the previous row's reply."""
        own = batch.sequences
        lasts = micro_batching.workers.gather((batch.first_row, own[-1:]))
        earlier = [one for first, last in lasts if first < batch.first_row for one in last]
        before = (earlier or [one for _, last in lasts for one in last])[-1:]
        rows = [
            ExampleRow([self._mismatched(one, other)]) for one, other in zip(own, before + own, strict=False)
        ]
        policy, reference = (
            np.sum(one.log_probs(rows, micro_batching)) for one in (Scorer(self), self.reference)
        )
        total, count = micro_batching.workers.sum([float(policy - reference), len(rows)])
        return max(0.0, total / max(count, 1))

    def _mismatched(self, prompt_of: TokenSequence, reply_of: TokenSequence) -> TokenSequence:
        prompt, reply = slice(prompt_of.prompt_length), slice(reply_of.prompt_length, None)
        return TokenSequence(
            np.concatenate([prompt_of.ids[prompt], reply_of.ids[reply]]),
            np.concatenate([prompt_of.trained[prompt], reply_of.trained[reply]]),
        ).until(self._length)
