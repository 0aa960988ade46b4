"""A stage's training records: metrics.json, TensorBoard events, and progress in the log."""

import json
import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from detectron2.utils import comm
from torch import Tensor

from longtail.checkpoint.run_folder import METRICS
from longtail.console import SECONDS_BETWEEN_LINES
from longtail.distributed import summed_over_processes
from longtail.engine.forecast import Forecast
from longtail.engine.writers import Writers
from longtail.errors import UserError
from longtail.evaluation.scoring import HEADLINE, Scores
from longtail.outputs import Outputs

logger = logging.getLogger(__name__)


class MetricsWriter:
    """Sums the losses on the device, and reads them only when they are written."""

    def __init__(
        self,
        outputs: Outputs,
        writers: Writers,
        folder: Path,
        first_step: int,
        length: int,
        forecast: Forecast,
        take_metrics: Callable[[], dict[str, float]] = dict,
    ) -> None:
        self.outputs, self.writers, self.take_metrics = outputs, writers, take_metrics
        self.name, self.path = folder.name, folder / METRICS
        self.length, self._forecast = length, forecast
        self.steps_after = forecast.steps - (length - first_step)
        self._sums: Tensor | None = None
        self._names: list[str] = []
        self._count, self._pace = 0, 0.0
        self._logged = -math.inf
        self.restart_clock()
        self._events = None
        if comm.is_main_process():
            from torch.utils.tensorboard import SummaryWriter

            self._forget_from(first_step)
            self._events = SummaryWriter(str(folder), purge_step=first_step)

    def _forget_from(self, step: int) -> None:
        """Drops what an interrupted run recorded after its last checkpoint."""
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        with self.outputs.write(self.path, grows=True) as file:
            whole = (line for line in lines if line.endswith(b"}\n"))
            file.writelines(line for line in whole if json.loads(line)["iteration"] < step)

    def add(self, losses: Mapping[str, Tensor]) -> None:
        values = torch.stack(list(losses.values()))
        self._names, self._count = list(losses), self._count + 1
        self._sums = values if self._sums is None else self._sums + values
        self._forecast.step_done()

    def flush(self, step: int, rate: float) -> None:
        """Records the mean since the last call, over all processes, as that of `step`."""
        if self._sums is None:
            return
        means = (summed_over_processes(self._sums) / (self._count * comm.get_world_size())).tolist()
        losses = dict(zip(self._names, means, strict=True))
        total, now = sum(means), time.monotonic()
        if not math.isfinite(total):
            raise UserError(
                f"Stage {self.name} diverged by step {step + 1}: the loss is {total}. Lower "
                "SOLVER.BASE_LR or set SOLVER.CLIP_GRADIENTS. Its checkpoints are from before."
            )
        pace = (now - self._since) / self._count
        steady = (self._forecast.clock() - self._steady_since) / self._count
        self._pace = 0.7 * self._pace + 0.3 * steady if self._pace else steady
        self._sums, self._count = None, 0
        self.restart_clock()
        extras = self.take_metrics()
        self.write(step, {"total_loss": total, **losses, "lr": rate, "time": pace, **extras})

        left = self.length - step - 1
        if now - self._logged >= SECONDS_BETWEEN_LINES or not left:
            self._logged = now
            parts = " ".join(
                f"{name.removeprefix('loss_')} {value:.3f}" for name, value in losses.items()
            )
            stage, run = (
                self._forecast.time_for(steps, self._pace)
                for steps in (left, left + self.steps_after)
            )
            logger.info(
                f"{self.name} {step + 1:,}/{self.length:,}  loss {total:.3f} ({parts})  "
                f"lr {rate:.2g}  {pace:.3f} s/step  left: stage {stage}, run {run}"
            )

    def write(self, step: int, values: Mapping[str, float]) -> None:
        if self._events:
            line = json.dumps({"iteration": step, **values}) + "\n"
            self.outputs.append(self.path, line.encode())
            for name, value in values.items():
                self._events.add_scalar(name, value, step)
        self.writers.write(step, values)

    def write_scores(self, step: int, results: Mapping[str, Scores]) -> None:
        """The headline figures, under detectron2's names for them."""
        values = {
            f"{dataset}/{kind}/{key}" if len(results) > 1 else f"{kind}/{key}": value
            for dataset, scores in results.items()
            for kind, metrics in scores.items()
            for key in HEADLINE
            if (value := metrics[key]) is not None
        }
        self.write(step, values)

    def has_scores(self, step: int) -> bool:
        """Whether an evaluation is recorded for `step`. All processes must ask."""
        lines = self.path.read_bytes().splitlines() if self._events else []
        records = (record for record in map(json.loads, lines) if record["iteration"] == step)
        return comm.all_gather(any("total_loss" not in record for record in records))[0]

    def restart_clock(self) -> None:
        """Keeps time that was not spent training out of the estimate."""
        self._since, self._steady_since = time.monotonic(), self._forecast.clock()

    def close(self) -> None:
        if self._events:
            self._events.close()
