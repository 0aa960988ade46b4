"""A run's records, for detectron2 `EventWriter`s such as one for Weights & Biases."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from detectron2.utils import comm
from detectron2.utils.events import EventStorage, EventWriter


@dataclass(frozen=True)
class Writers:
    storage: EventStorage
    writers: Sequence[EventWriter]
    steps_before: int = 0

    def after(self, steps: int) -> "Writers":
        """For a stage that follows so many steps. A writer's steps count through the whole run."""
        return replace(self, steps_before=steps)

    def go_to(self, step: int) -> None:
        self.storage.iter = self.steps_before + step

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self.go_to(step)
        self.storage.put_scalars(**values, smoothing_hint=False)  # losses are means already
        for writer in self.writers:
            writer.write()


@contextmanager
def writing_events(writers: Sequence[EventWriter]) -> Iterator[Writers]:
    """Opens the storage that writers read and models may log to. Only the first process writes."""
    with EventStorage() as storage, ExitStack() as stack:
        for writer in writers:
            stack.enter_context(closing(writer))
        yield Writers(storage, writers if comm.is_main_process() else ())
