"""Group relative policy optimization (Shao et al., 2024). A step is one rollout, and all the updates on it.

So no checkpoint falls between two updates, and none needs to hold samples. P: prompts, G: completions of each,
N: their trained tokens.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.data.order.batches import BatchReader
from rayapp.data.order.example_batches import ExampleBatch, ExampleRow
from rayapp.data.permutation import key_of
from rayapp.data.tokenize.chat_encoding import chat_encoder
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.models.build import stop_ids
from rayapp.objectives.base import MetricAccumulator, MicroBatching, StepPlan
from rayapp.objectives.group_scores import GroupScorer, advantages_of
from rayapp.objectives.reference import Scorer
from rayapp.objectives.reward_functions import Completion, Rewards, TrainerState
from rayapp.objectives.sequences import SequenceObjective
from rayapp.objectives.tool_turns import Episode, ToolRunner
from rayapp.recipe import Recipe, objective_settings
from rayapp.recipe.data import Resets

# The KV cache holds this many tokens for each token of a micro-batch.
CACHED_PER_TRAINED_TOKEN = 16
_METRICS = ("completion_tokens", "finished", "kl", "clipped", "tool_calls", "tool_failures")


class Grpo(SequenceObjective):
    _settings: objective_settings.Grpo

    def __init__(self, model: Any, dtype: torch.dtype, settings: objective_settings.Grpo) -> None:
        super().__init__(model, dtype, settings)
        each_reward = (f"reward/{name}" for name in settings.rewards)
        self.metrics = MetricAccumulator([*GroupScorer.METRICS, *_METRICS, *each_reward])
        self._old_log_probs: dict[int, Tensor] | None = None
        """Under the policy that sampled them, by the completion's number. None while there is only one update."""

    def prepare(self, recipe: Recipe, reader: BatchReader) -> None:
        self._seed, tokenizer, settings = recipe.seed, reader.tokenizer, self._settings
        self._steps = reader.order.steps
        self._encoder = chat_encoder(tokenizer, reader.tokens_folder)
        stops = stop_ids(self.model, tokenizer.stop_ids)
        self._sampling = Sampling(stops, tokenizer.vocab_size, settings.temperature)
        rewards = Rewards(settings.rewards, self.model.device, self._dtype, recipe.model.trust_remote_code)
        self._scorer = GroupScorer(rewards, self.metrics, self.note)
        if settings.tools.functions:
            self._tools = ToolRunner(settings.tools, self._encoder, stops, settings.max_new_tokens)

    def plan(self, batch: ExampleBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        """Validation draws one completion for each prompt, and its loss is minus the reward."""
        settings, size = self._settings, self._settings.group_size if step else 1
        episodes = self._roll_out(batch, step, size, micro_batching)
        rows = (row for row in batch.rows for _ in range(size))
        state = TrainerState(step - 1 if step else self._steps, self._steps)
        completions = [
            Completion(self._text(one.reply, row), row.metadata, one.completion.tolist(), one.earlier, state)
            for row, one in zip(rows, episodes, strict=True)
        ]
        rewards_PG = self._scorer.score(completions, size, step, micro_batching.workers)
        lengths_PG = np.array([one.sequence.trained.sum() for one in episodes], int).reshape(-1, size)
        finished_PG = np.isin([one.reply[-1] for one in episodes], self._sampling.stop_ids).reshape(-1, size)
        self.metrics.add(completion_tokens=lengths_PG, finished=finished_PG)
        if not step:
            return StepPlan([], int(np.isfinite(rewards_PG).sum()), 0, loss=-float(np.nansum(rewards_PG)))
        self.samples = []
        if settings.log_every and (step == 1 or step % settings.log_every == 0):
            own = list(map(self._logged, episodes[:size], completions, rewards_PG[:1].ravel().tolist()))
            # The step's first group, whichever worker has it.
            self.samples = next(filter(None, micro_batching.workers.gather(own)), [])

        advantages_PG, std_P = advantages_of(rewards_PG)
        counted_P = (std_P > 0) | (not settings.drop_groups_without_spread)
        trained_PG = counted_P[:, None] & (finished_PG | (not settings.mask_truncated))
        if settings.mask_truncated:
            self._scorer.report_cut_off(step, bool(micro_batching.workers.sum([finished_PG.sum()])[0]))
        terms = {
            "dapo": lengths_PG[trained_PG].sum(),
            "grpo": counted_P.sum() * size,
            "dr_grpo": counted_P.sum() * size * settings.max_new_tokens,
        }[settings.loss]
        with_gradient = trained_PG & ((advantages_PG != 0) | bool(self.reference))
        first = batch.first_row * size
        trained = [
            ExampleRow([episodes[n].sequence], {"advantage": advantages_PG.flat[n]}, number=first + n)
            for n in np.flatnonzero(with_gradient).tolist()
        ]
        update, *later = self._updates(batch.first_row, trained, int(terms), micro_batching)
        return update._replace(tokens=batch.tokens + int(lengths_PG.sum()), later_updates=later)

    def forward(self, part: ExampleBatch) -> Tensor:
        settings, sequences = self._settings, part.sequences
        counts = [int(one.trained.sum()) for one in sequences]
        log_probs_N = self.token_log_probs(sequences, settings.temperature)
        # In the first update the ratio is 1, and only carries the gradient.
        log_ratio_N = log_probs_N - self._old(part.rows, log_probs_N.detach(), counts)
        ratio_N = log_ratio_N.exp()
        if settings.ratio == "sequence":  # The geometric mean, as in GSPO (Zheng et al., 2025).
            ratio_N = (self.sum_by_sequence(sequences, log_ratio_N) / self.tensor(counts)).exp()
            ratio_N = ratio_N[self.owners(sequences)]
        advantages_N = self.for_each_token(sequences, [row.metadata["advantage"] for row in part.rows])
        loss_N = -ratio_N * advantages_N
        if self._old_log_probs is not None:
            limited_N = -ratio_N.clamp(1 - settings.epsilon, 1 + settings.upper_epsilon) * advantages_N
            self.metrics.add(clipped=limited_N > loss_N)
            loss_N = torch.maximum(loss_N, limited_N)
        if self.reference and part.rows:
            gap_N = torch.cat([row.metadata["reference"] for row in part.rows]) - log_probs_N
            kl_N = (gap_N.expm1() - gap_N) * log_ratio_N.exp()
            self.metrics.add(kl=kl_N)
            loss_N = loss_N + settings.beta * kl_N
        if settings.loss == "grpo":
            loss_N = loss_N / self.for_each_token(sequences, counts)
        return loss_N.sum()

    def sample(
        self, batch: ExampleBatch, step: int | None, size: int, micro_batching: MicroBatching
    ) -> list[list[np.ndarray]]:
        """Samples `size` replies to each prompt. The random numbers depend only on seed, step and row."""
        requests = [
            Request(prompt.ids, self._settings.max_new_tokens, key_of(self._seed, step, "samples", row), size)
            for row, prompt in enumerate(batch.sequences, batch.first_row)
        ]
        return self._generate(requests, size, micro_batching)

    def _roll_out(
        self, batch: ExampleBatch, step: int | None, size: int, micro_batching: MicroBatching
    ) -> list[Episode]:
        settings, groups = self._settings, self.sample(batch, step, size, micro_batching)
        episodes = [
            Episode.of(prompt.ids, reply)
            for prompt, group in zip(batch.sequences, groups, strict=True)
            for reply in group
        ]
        if not settings.tools.functions:
            return episodes
        going = dict(enumerate(episodes, batch.first_row * size))
        for turn in range(settings.tools.max_turns):
            going = self._tools.answer(going)
            if not micro_batching.workers.sum([len(going)])[0]:
                break
            requests = self._tools.requests(going, turn, self._seed, step)
            for one, (reply,) in zip(
                going.values(), self._generate(requests, 1, micro_batching), strict=True
            ):
                one.add(reply, trained=True)
        failed = [number < one.failed_calls for one in episodes for number in range(one.calls)]
        self.metrics.add(tool_calls=[one.calls for one in episodes], tool_failures=failed)
        return episodes

    def _generate(
        self, requests: list[Request], size: int, micro_batching: MicroBatching
    ) -> list[list[np.ndarray]]:
        """The `size` completions of each request. Workers that shard the model must all call it."""
        workers, tokens = micro_batching.workers, micro_batching.tokens
        longest = max((len(one.prompt) for one in requests), default=1)
        width = longest + max((one.max_new_tokens for one in requests), default=0)
        at_once = max(1, min(CACHED_PER_TRAINED_TOKEN * tokens // (size * width), 4 * tokens // longest))
        order = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
        any_worker = (lambda going: workers.sum([going])[0] > 0) if workers.shards_weights else bool
        generate = functools.partial(self._generator.generate, batch_size=at_once, any_worker=any_worker)
        with self.autocast(cache=True):
            completions = self.infer(lambda: generate([requests[index] for index in order], self._sampling))
        return [completions[place * size : (place + 1) * size] for place in np.argsort(order).tolist()]

    def _updates(
        self, first_row: int, rows: list[ExampleRow], terms: int, micro_batching: MicroBatching
    ) -> list[StepPlan]:
        """Completions are dealt to the mini-batches by their number in the whole step, whatever the workers."""
        settings, count = self._settings, self._settings.mini_batches
        if self.reference:
            rows = self.reference.attach_token_log_probs(rows, micro_batching, settings.temperature)
        self._old_log_probs = {} if settings.updates > 1 else None
        if count > 1:  # The first mini-batch's come from its own update.
            later = [row for row in rows if row.number % count]
            scored = Scorer(self).attach_token_log_probs(later, micro_batching, settings.temperature)
            self._old_log_probs = {row.number: row.metadata["reference"] for row in scored}
        dealt = ([row for row in rows if row.number % count == number] for number in range(count))
        plans = [StepPlan(self.parts(first_row, some, micro_batching), terms / count, 0) for some in dealt]
        return plans * settings.iterations

    def _old(self, rows: Sequence[ExampleRow], now_N: Tensor, counts: list[int]) -> Tensor:
        if (known := self._old_log_probs) is None or not rows:
            return now_N
        each = zip(rows, now_N.split(counts), strict=True)
        return torch.cat([known.setdefault(row.number, now) for row, now in each])

    def _check_model(self, resets: Resets, segments: bool) -> None:
        super()._check_model(resets, segments)
        self._try_sharing_prefixes()
        self._generator = Generator(self.model)
        _ = self._generator.padded_columns  # Probed now, by all workers together.

    def _text(self, ids: np.ndarray, row: ExampleRow) -> str:
        reply = ids[: len(ids) - (ids[-1] in self._sampling.stop_ids)].tolist()
        return self._encoder.decode_reply(reply, not isinstance(row.metadata["prompt"], str))

    def _logged(self, episode: Episode, completion: Completion, reward: float) -> dict[str, Any]:
        decode, ids = self._encoder.reference.decode, episode.sequence.ids.tolist()
        before_reply = decode(ids[episode.prompt_length : -len(episode.reply)])
        texts = {"prompt": decode(ids[: episode.prompt_length]), "completion": before_reply + completion.text}
        return texts if np.isnan(reward) else texts | {"reward": reward}
