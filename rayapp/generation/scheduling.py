"""Which waiting requests start next, and which of them share a prefix or a forward pass."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from rayapp.generation.decoding import ContinuousDecoder, Decoder, PrefixCache
from rayapp.generation.prefix_tree import shared_lengths
from rayapp.generation.request import Request

# One more forward pass takes as long as so many more tokens in a pass.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 32, 2048
# A prefix gets a pass of its own only if it saves more tokens than this.
_MIN_SAVED_TOKENS = 16
# Rows are admitted once this share of the slots is free, since that takes a forward pass.
_FREE_SHARE = 1 / 8


class Scheduler(Protocol):
    requests: Sequence[Request]
    decoder: Decoder

    def admit(self, running: int) -> list[int]:
        """Add the rows of some waiting requests to the end of `decoder`, and return the requests' numbers."""


class StaticBatches:
    """Starts a batch when the one before has ended, for a model whose cache cannot be cut and joined."""

    decoder: Decoder

    def __init__(
        self, model: Any, requests: Sequence[Request], batch_size: int, before_forward: Callable[[], object]
    ) -> None:
        self.requests, self._model, self._before_forward = requests, model, before_forward
        order = sorted(range(len(requests)), key=lambda number: -len(requests[number].prompt))
        self._batches = deque(order[start : start + batch_size] for start in range(0, len(order), batch_size))

    def admit(self, running: int) -> list[int]:
        if running or not self._batches:
            return []
        batch = [self.requests[number] for number in self._batches[0]]
        self._before_forward()
        self.decoder = Decoder(self._model, [one.prompt for one in batch])
        self.decoder.keep(_rows_of(batch))
        return self._batches.popleft()


class ContinuousBatches:
    """Starts requests as rows finish. The longest prompts go first, so running rows have similar lengths."""

    decoder: Decoder

    def __init__(
        self, model: Any, requests: Sequence[Request], batch_size: int, before_forward: Callable[[], object]
    ) -> None:
        self.requests, self._model, self._before_forward = requests, model, before_forward
        self._batch_size = batch_size
        self._slots = sum(sorted(one.num_completions for one in requests)[-batch_size:])
        self.decoder = self._running = ContinuousDecoder(model, self._slots)
        self._max_padding = _CPU_PASS_TOKENS if model.device.type == "cpu" else _GPU_PASS_TOKENS
        self._groups = deque(prefix_groups([one.prompt for one in requests]))
        self._ready: deque[tuple[int, int]] = deque()
        """The requests whose prefixes are cached, each with the number of its other tokens."""
        self._taken = 0
        """How many of the requests with those prefixes have started."""

    def admit(self, running: int) -> list[int]:
        free, admitted = self._slots - running, list[int]()
        if free < self._slots * _FREE_SHARE:
            return []
        while self._ready or (self._groups and free >= self.requests[self._groups[0][1][0]].num_completions):
            if not self._ready:
                self._cache_prefixes()
            next_ones = list(itertools.islice(self._ready, self._batch_size))
            rows = np.cumsum([self.requests[number].num_completions for number, _ in next_ones])
            if not (count := self._in_one_pass([rest for _, rest in next_ones[: (rows <= free).sum()]])):
                break
            numbers = [self._ready.popleft()[0] for _ in range(count)]
            self._before_forward()
            started = self._prefixes.decoder(slice(self._taken, self._taken + count))
            self._running.join(started, _rows_of([self.requests[number] for number in numbers]))
            self._taken, free, admitted = self._taken + count, free - rows[count - 1], admitted + numbers
        return admitted

    def _cache_prefixes(self) -> None:
        count = self._in_one_pass([shared for shared, _ in itertools.islice(self._groups, self._batch_size)])
        groups = [self._groups.popleft() for _ in range(count)]
        if any(shared for shared, _ in groups):
            self._before_forward()
        prompts = [(shared, [self.requests[one].prompt for one in numbers]) for shared, numbers in groups]
        self._prefixes, self._taken = PrefixCache(self._model, prompts), 0
        self._ready.extend(
            (one, len(self.requests[one].prompt) - shared) for shared, numbers in groups for one in numbers
        )

    def _in_one_pass(self, lengths: Sequence[int]) -> int:
        """How many of the first rows to pad to one width, before the padding costs more than another pass."""
        padded = np.maximum.accumulate(lengths) * np.arange(1, len(lengths) + 1)
        return int((padded - np.cumsum(lengths) <= self._max_padding).sum())


def prefix_groups(prompts: Sequence[np.ndarray]) -> list[tuple[int, list[int]]]:
    """The grouping that saves the most tokens: each group's shared length and prompts, the longest first.

    No prompt's last token is shared, because its logits are needed.
    """
    order = sorted(range(len(prompts)), key=lambda number: prompts[number][:-1].astype(">u4").tobytes())
    with_previous = shared_lengths([prompts[number][:-1] for number in order])
    # For each count of the sorted prompts: the most that they can save, and their last group's size and prefix.
    saved, last = np.zeros(len(order) + 1, np.int64), [(0, 0)]
    for end in range(1, len(order) + 1):
        shared = np.append(0, np.minimum.accumulate(with_previous[end - 1 : 0 : -1]))
        others = np.arange(end)
        totals = saved[end - 1 :: -1] + others * shared - _MIN_SAVED_TOKENS * (others > 0)
        best = int(totals.argmax())
        saved[end] = totals[best]
        last.append((best + 1, int(shared[best])))
    groups, end = [], len(order)
    while end:
        size, length = last[end]
        groups.append((length, sorted(order[end - size : end], key=lambda number: -len(prompts[number]))))
        end -= size
    return sorted(groups, key=lambda group: -len(prompts[group[1][0]]))


def _rows_of(requests: Sequence[Request]) -> np.ndarray:
    """A prompt is read once, and then copied for each of its completions."""
    return np.arange(len(requests)).repeat([one.num_completions for one in requests])
