"""A class-agnostic network that tightens boxes, draws their masks, and predicts their IoU."""

from longtail.modeling.refiner.network import Refined, Views
from longtail.modeling.refiner.refiner import Refiner
from longtail.modeling.refiner.selection import select

__all__ = ["Refined", "Refiner", "Views", "select"]
