"""Which trial of a ladder comes next. Those of one width and rate form a chain, and run from short to long."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rayapp.ladders.ladder import RATE, STEPS, Ladder
from rayapp.ladders.rungs import rungs_of
from rayapp.sweeps.folder import UNFINISHED, Trial, Values
from rayapp.sweeps.samplers import Sampler


class LadderSampler(Sampler):
    def __init__(self, ladder: Ladder, trials: Sequence[Trial]) -> None:
        self._ladder = ladder
        self.update(trials)

    def update(self, trials: Sequence[Trial]) -> None:
        """Call it whenever a trial has been added or has ended."""
        ladder = self._ladder
        self.left = 0
        self.ready: list[Values] = []
        """The trials that wait for no other. The widest come first, since they take longest."""
        for width in reversed(ladder.widths):
            own = [trial for trial in trials if trial.values[ladder.width_key] == width]
            for rate in self._rates(own):
                chain = {one.values[STEPS]: one for one in own if one.values[RATE] == rate}
                untried = [steps for steps in ladder.lengths if steps not in chain]
                self.left += len(untried)
                if untried and not any(one.status in UNFINISHED for one in chain.values()):
                    self.ready.append(ladder.values(width, rate, untried[0]))

    def sample(self, trials: Sequence[Trial]) -> Values | None:
        return self.ready[0]

    def _rates(self, trials: Sequence[Trial]) -> Iterator[float]:
        """The rates of one width: the listed ones, and then one more at a time while a best is at an edge."""
        ladder, rates = self._ladder, list(self._ladder.rates)
        yield from ladder.rates
        for _ in range(ladder.scaling.extra_rates if len(rates) > 1 else 0):
            ended = [one for one in trials if one.values[RATE] in rates and one.status not in UNFINISHED]
            if sum(one.values[STEPS] in ladder.lengths for one in ended) < len(rates) * len(ladder.lengths):
                return
            edges = Counter(rung.edge for rung in rungs_of(ladder, ended))
            if not (edges["lowest"] or edges["highest"]):
                return
            last, before = (rates[-1], rates[-2]) if edges["highest"] >= edges["lowest"] else rates[:2]
            rates = sorted([*rates, added := float(f"{last * last / before:.6g}")])
            yield added
