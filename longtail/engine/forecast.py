"""How long the rest of a run will take."""

import logging
import time

import numpy as np
from detectron2.utils import comm

from longtail.console import duration
from longtail.feature_cache import active_cache

logger = logging.getLogger(__name__)


class Forecast:
    """Logs the expected training time once, as soon as a few steps have been timed.

    Features that go into the cache are timed apart, since later epochs do not pay for them.
    """

    MAX_STEPS, MAX_SECONDS = 20, 10

    def __init__(self, steps: int = 0, num_images: int = 0, batch_size: int = 0) -> None:
        self.steps, self.num_images = steps, num_images
        self.images_a_step = batch_size / comm.get_world_size()
        self._cache, self._started, self._ends = active_cache(), 0.0, list[float]()
        self._is_logged = False

    def clock(self) -> float:
        """Seconds, not counting those spent on features."""
        return time.monotonic() - (self._cache.seconds_computing if self._cache else 0)

    def time_for(self, steps: int, pace: float) -> str:
        """Of the next `steps`, which take `pace` each by `clock`."""
        draws, images = steps * self.images_a_step, self.num_images / comm.get_world_size()
        features = self._cache.seconds_to_come(images, draws) if self._cache else 0
        return duration(steps * pace + features)

    def step_done(self) -> None:
        if self._is_logged:
            return
        self._ends.append(self.clock())
        if len(self._ends) == 1:  # the first step loads and compiles, so timing starts here
            self._started = time.monotonic()
        elif (
            len(self._ends) >= min(self.MAX_STEPS, self.steps)
            or time.monotonic() - self._started > self.MAX_SECONDS
        ):
            self._is_logged, left = True, self.steps - len(self._ends)
            expected = self.time_for(left, float(np.median(np.diff(self._ends))))
            logger.info(f"Expected time: {expected} for the {left:,} steps left, plus evaluation.")
