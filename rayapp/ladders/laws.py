"""Fit the loss and the best learning rate to parameters N and tokens D, with intervals."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, stats

from rayapp.recipe.scaling import MIN_LEVELS

MIN_POINTS = 8
"""The loss has five coefficients, and its intervals need points to spare."""
MIN_RATE_POINTS = 5
EXPONENT_RANGE = (0.02, 2.0)
_RESAMPLES = 200
_HUBER_DELTA = 0.01  # In the loss's logarithm: a point that is off by over 1% counts as an outlier.


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, resampled: np.ndarray) -> "Estimate":
        low, high = np.percentile(resampled, [2.5, 97.5])
        return cls(float(value), float(min(low, value)), float(max(high, value)))


@dataclass(frozen=True)
class LossLaw:
    """E + A / N^alpha + B / D^beta, fitted by a Huber loss on its logarithm as in Hoffmann et al. (2022)."""

    fits: np.ndarray
    """Rows of E, log A, log B, alpha and beta: the fit to all points, and then one for each resample.

    As a logarithm, an E near 0 would have no gradient, and would stay there in every resample.
    """
    residuals: np.ndarray
    """The logarithm of each measured loss over the fitted one."""

    @classmethod
    def fit(
        cls, parameters: ArrayLike, tokens: ArrayLike, losses: ArrayLike, resamples: int = _RESAMPLES
    ) -> "LossLaw":
        """The points must satisfy `supports_loss_law`."""
        points = np.log(np.array([parameters, tokens, losses], float))
        # Around their centre, a factor and its exponent are nearly independent, which helps the solver.
        centre = points[:2].mean(axis=1)
        points[:2] -= centre[:, None]
        lowest = np.exp(points[2].min())
        starts = (
            np.array([floor, *[np.log((lowest - floor) / 2)] * 2, alpha, beta])
            for floor, alpha, beta in itertools.product((0.3 * lowest, 0.8 * lowest), (0.2, 0.7), (0.2, 0.7))
        )
        best = min((_solve(points, start) for start in starts), key=lambda one: one.cost)
        rows, rng, count = [best.x], np.random.default_rng(0), points.shape[1]
        while len(rows) <= resamples:
            drawn = points[:, rng.integers(count, size=count)]
            if min(len(set(axis)) for axis in drawn[:2]) >= MIN_LEVELS:
                rows.append(_solve(drawn, best.x).x)
        fits = np.array(rows)
        fits[:, 1:3] += fits[:, 3:] * centre
        return cls(fits, -best.fun)

    @property
    def coefficients(self) -> dict[str, Estimate]:
        columns = np.hstack([self.fits[:, :1], np.exp(self.fits[:, 1:3]), self.fits[:, 3:]]).T
        names = "E", "A", "B", "alpha", "beta"
        return {name: Estimate.of(one[0], one) for name, one in zip(names, columns, strict=True)}

    def losses(self, parameters: ArrayLike, tokens: ArrayLike) -> np.ndarray:
        """A row for each fit, and a column for each pair of arguments."""
        e, a, b, alpha, beta = self.fits.T[:, :, None]
        return e + np.exp(a - alpha * np.log(parameters)) + np.exp(b - beta * np.log(tokens))

    def predict(self, parameters: float, tokens: float) -> Estimate:
        """The interval is for one new run, so it includes the scatter of runs around the law."""
        losses, count = self.losses(parameters, tokens)[:, 0], len(self.residuals)
        scatter = self.residuals * np.sqrt(count / (count - self.fits.shape[1]))
        return Estimate.of(losses[0], np.outer(losses, np.exp(scatter)))


def supports_loss_law(parameters: list[int], tokens: list[int]) -> bool:
    return len(parameters) >= MIN_POINTS and min(len(set(parameters)), len(set(tokens))) >= MIN_LEVELS


def _solve(points: np.ndarray, start: np.ndarray) -> optimize.OptimizeResult:
    log_n, log_d, log_loss = points

    def terms(x: np.ndarray) -> np.ndarray:
        return np.exp([x[1] - x[3] * log_n, x[2] - x[4] * log_d])

    def jacobian(x: np.ndarray) -> np.ndarray:
        of_size, of_tokens = terms(x)
        columns = [np.ones_like(log_n), of_size, of_tokens, -of_size * log_n, -of_tokens * log_d]
        return (np.array(columns) / (x[0] + of_size + of_tokens)).T

    low, high = EXPONENT_RANGE
    return optimize.least_squares(
        lambda x: np.log(x[0] + terms(x).sum(axis=0)) - log_loss,
        start,
        jacobian,
        bounds=([0, -20, -20, low, low], [np.inf, 10, 10, high, high]),
        loss="huber",
        f_scale=_HUBER_DELTA,
        ftol=1e-6,
        max_nfev=100,
    )


@dataclass(frozen=True)
class RateLaw:
    """c * N^a * D^b, fitted by least squares on its logarithm."""

    solution: np.ndarray
    """log c, a and b."""
    covariance: np.ndarray
    degrees_of_freedom: int

    @classmethod
    def fit(cls, parameters: ArrayLike, tokens: ArrayLike, rates: ArrayLike) -> "RateLaw | None":
        """None if the points are too few, or do not tell size from length."""
        log_n, log_d, log_rate = np.log(np.array([parameters, tokens, rates], float))
        design = np.array([np.ones_like(log_n), log_n, log_d]).T
        if len(design) < MIN_RATE_POINTS or np.linalg.matrix_rank(design) < 3:
            return None
        solution, squares, *_ = np.linalg.lstsq(design, log_rate)
        spare = len(design) - 3
        return cls(solution, squares[0] / spare * np.linalg.inv(design.T @ design), spare)

    @property
    def coefficients(self) -> dict[str, Estimate]:
        log_c, a, b = map(self._along, np.eye(3))
        return {"c": Estimate(*np.exp(log_c).tolist()), "a": a, "b": b}

    def predict(self, parameters: float, tokens: float) -> Estimate:
        logarithm = self._along(np.array([1, np.log(parameters), np.log(tokens)]))
        return Estimate(*np.exp(logarithm).tolist())

    def _along(self, weights: np.ndarray) -> Estimate:
        value, variance = float(weights @ self.solution), max(0, weights @ self.covariance @ weights)
        margin = float(stats.t.ppf(0.975, self.degrees_of_freedom) * np.sqrt(variance))
        return Estimate(value, value - margin, value + margin)
