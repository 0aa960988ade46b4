"""From predictions to the records of a results file."""

from collections.abc import Iterator, Sequence

from longtail.data.records import Id
from longtail.evaluation.results import Detection
from longtail.structures.predictions import Predictions


def as_records(
    found: Predictions, image_ids: Sequence[Id], category_ids: Sequence[Id | None]
) -> list[Detection]:
    """With the user's own ids. A class whose id is None is not in their file, and is left out."""
    records: Iterator[Detection] = map(
        Detection,
        [image_ids[image] for image in found.image.tolist()],
        [category_ids[label] for label in found.category.tolist()],
        found.boxes.round(3).tolist(),
        found.scores.tolist(),
        found.masks or [None] * len(found),
    )
    return [record for record in records if record.category_id is not None]
