"""The rows of step N, as a pure function of the recipe, the shards and N."""

import math
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

from rayapp import storage
from rayapp.data.base_order import BaseOrder
from rayapp.data.megatron.order import IndexedOrder, Window
from rayapp.data.order.blend import Blend, Weights, whole_number_phases
from rayapp.data.order.sources import ExampleSource, NumberedRow, Row, TextSource
from rayapp.data.permutation import key_of, permute
from rayapp.data.shards.corpus import Corpus
from rayapp.recipe import Data, Recipe

AnyRow = Row | NumberedRow | Window


class Order(BaseOrder):
    sources: dict[str, TextSource | ExampleSource]

    def __init__(self, recipe: Recipe, corpus: Corpus) -> None:
        super().__init__(recipe, corpus)
        data, branch = recipe.data, self.branch
        self.sources, self.positions = {}, {}
        for name in data.sources:
            shards = corpus.sources[name]
            source = ExampleSource(name, shards.rows) if shards.rows else TextSource(name, shards, data)
            order = storage.digest(source.identity, self._seed)
            self.sources[name] = source
            self.positions[name] = branch.position(name, shards.content, order, source.train_rows)

        sizes = {name: source.train_rows for name, source in self.sources.items()}
        # Weighted by size, every sum(sizes) rows take exactly one epoch from every source.
        phases: Mapping[int, Mapping[str, float]] = weight_phases(data) if data.weighted else {0: sizes}
        first = phases[max(steps for steps in phases if steps <= branch.step)]
        self.keeps_blend = not branch.step or self._digest(whole_number_phases({0: first})[0]) == branch.blend
        if (wanted := self._wanted_rows()) is None:
            epochs = Fraction(str(recipe.train.epochs))
            left = {
                name: epochs * size - round(self.positions[name].epochs * size)
                for name, size in sizes.items()
            }
            if not self.keeps_blend:  # Some sources are further on than others.
                left = {name: Fraction(max(0, math.ceil(rows))) for name, rows in left.items()}
                first = {name: int(rows) for name, rows in left.items()} if any(left.values()) else first
            wanted = branch.rows + math.ceil(sum(left.values()))
        self.total_rows = wanted

        later = {self.batches.rows_after(steps): one for steps, one in phases.items() if steps > branch.step}
        self._blend = Blend(
            {branch.blend_start if self.keeps_blend else branch.rows: first} | later, self._seed
        )
        self._dealt_earlier = self._blend.counts(branch.rows)

    def rows(self, step: int, positions: range | None = None) -> list[AnyRow]:
        """A step's rows, or those at some positions. Steps count from 1, and the last may lack rows."""
        numbers = self.batches.rows_of(step)
        wanted = numbers if positions is None else numbers[positions.start : positions.stop]
        return [self._row(*self._blend.locate(number)) for number in wanted if number < self.total_rows]

    def validation(self, name: str, indices: range) -> list[AnyRow]:
        return [self.sources[name].validation_row(index) for index in indices]

    def opened(self, tokens_folder: str) -> "Order":
        """Unlike an indexed order, this one has no files to open."""
        return self

    def blend_until(self, steps: int) -> dict[int, Weights]:
        rows = self.batches.rows_after(steps)
        return {start: weights for start, weights in self._blend.phases.items() if start < rows}

    def _row(self, name: str, dealt: int) -> AnyRow:
        source, position = self.sources[name], self.positions[name]
        epoch, index = divmod(position.taken + dealt - self._dealt_earlier[name], source.train_rows)
        key = key_of(self._seed, position.shuffle_name, epoch)
        return source.train_row(permute(index, source.train_rows, key))

    def _rows_taken(self, end: int) -> Counter[str]:
        return self._blend.counts(end) - self._dealt_earlier

    def _blend_at(self, row: int) -> tuple[str, int]:
        start = max(start for start in self._blend.phases if start <= row)
        return self._digest(self._blend.phases[start]), start

    def _digest(self, weights: Weights) -> str:
        return storage.digest(weights, self._seed)


def weight_phases(data: Data) -> dict[int, dict[str, float]]:
    """Every source's weight, by the number of steps after which it applies."""
    return {
        start: {name: source.weight_after(start) for name, source in data.sources.items()}
        for start in data.phase_starts
    }


AnyOrder = Order | IndexedOrder


def order_of(recipe: Recipe, corpus: Corpus) -> AnyOrder:
    return Order(recipe, corpus) if recipe.data.order == "rayapp" else IndexedOrder(recipe, corpus)
