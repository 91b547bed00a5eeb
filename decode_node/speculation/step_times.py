"""How long a model's step takes for each number of rows, learnt from the steps that it runs."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvrelay.internal.scheduling.cost import Cost

# The numbers of rows that have an estimate of their own. Others lie on a line between two.
_KNOTS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 128, 256, 1024])
# Of the logarithms of the times. All may be off alike, and near knots are off in a like way.
_FIRST_COVARIANCE = 0.5**2 + 0.25**2 * np.minimum.outer(np.log(_KNOTS), np.log(_KNOTS))
_DRIFT = 0.03**2  # in each step, and common to all: contexts grow, and the machine has other work
_NOISE = 0.1**2  # of one timing
# What is kept of the past in each step. So a size that once looked slow is tried again.
_MEMORY = 0.998


class StepTimes:
    """A Kalman filter over the logarithms of the times.

    No formula fits: the first rows hide behind the reading of the weights, kernels work in tiles
    of rows, and in a mixture of experts each row reads weights of its own.
    """

    def __init__(self, cost: Callable[[], Cost], max_rows: int) -> None:
        """`cost` gives the first guess, and follows the cores that the node has."""
        self.max_rows = max_rows
        self._cost = cost
        self._rows = np.arange(max_rows + 1)
        self._weights = np.array([np.interp(self._rows, _KNOTS, k) for k in np.eye(len(_KNOTS))]).T
        self._errors = np.zeros(len(_KNOTS))  # of the first guess
        self._covariance = _FIRST_COVARIANCE

    def seconds(self) -> NDArray[np.float64]:
        """Predicts a step's time, for each number of rows from 0 to `max_rows`."""
        cost = self._cost()
        # Reading the weights and the arithmetic mostly overlap.
        guess = np.hypot(cost.fixed, cost.linear * self._rows)
        return np.asarray(guess * np.exp(self._weights @ self._errors))

    def observe(self, rows: int, seconds: float) -> None:
        """Takes in the time of one step."""
        self.fade()
        weights = self._weights[rows]
        spread = self._covariance @ weights
        gain = spread / (weights @ spread + _NOISE)
        # Bounded, so that a step that the system held up counts for little.
        surprise = min(max(math.log(seconds / self.seconds()[rows]), -0.5), 0.5)
        self._errors += gain * surprise
        self._covariance = self._covariance - np.outer(gain, spread)

    def fade(self) -> None:
        """Lets one step go by."""
        self._errors *= _MEMORY
        kept = _MEMORY**2
        self._covariance = kept * self._covariance + (1 - kept) * _FIRST_COVARIANCE + _DRIFT
