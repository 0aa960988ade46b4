"""Putting the page together."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import jinja2

from longtail.console import printable
from longtail.errors import UserError
from longtail.evaluation.scoring import HEADLINE, KIND_NAMES
from longtail.report import diagnostics, gallery
from longtail.report.class_table import ClassTable, as_csv
from longtail.report.comparison import RESAMPLES, compare
from longtail.report.files import check_report
from longtail.report.findings import findings
from longtail.report.saved_run import Analysis, SavedRun


class Section:
    """All that the page shows of one run. A part whose files have gone is left out, and says so."""

    def __init__(self, run: SavedRun, is_compared: bool) -> None:
        self.run, self.left_out = run, list[str]()
        self.analysis: Analysis | None = None
        self.galleries: dict[str, list[gallery.Photo]] = {}
        if is_compared:
            self.analysis = run.analyse(with_masks=True)
        elif run.last:
            with self._optional("The analysis of errors"):
                self.analysis = run.analyse(with_masks=False)
        if self.analysis:
            with self._optional("The gallery"):
                self.galleries |= gallery.mistakes(self.analysis)
        pictures = None
        if run.mosaic_stage:
            with self._optional("The sample of mosaics"), run.where_it_ran():
                pictures = run.object_centric()
                self.galleries["Mosaics and their boxes"] = gallery.sample_mosaics(run, pictures)
        self.findings = list(findings(run, self.analysis))
        self.summary = diagnostics.ap_by_stage(run) if run.results else None
        self.bias = list(diagnostics.regression_bias(run, self.analysis))
        self.errors = list(diagnostics.errors(self.analysis)) if self.analysis else []
        self.table = ClassTable.of(run, self.analysis, pictures)

    @contextmanager
    def _optional(self, part: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.left_out.append(f"{part} is left out. {error}")


def write_report(folders: Sequence[Path], output: Path) -> None:
    """Writes the page, and its table of classes beside it as CSV."""
    outputs = check_report(output)
    runs = [SavedRun(folder) for folder in folders]
    if len({run.name for run in runs}) < len(runs):
        for number, (run, folder) in enumerate(zip(runs, folders, strict=True), 1):
            run.name = f"{number}: {folder}"
    sections = {run.name: Section(run, is_compared=len(runs) > 1) for run in runs}
    analyses = {name: section.analysis for name, section in sections.items() if section.analysis}
    table = as_csv({name: section.table for name, section in sections.items()})

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("longtail.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = environment.get_template("page.html").render(
        sections=sections,
        comparison=list(compare(analyses)) if len(runs) > 1 else [],
        resamples=RESAMPLES,
        csv=table,
        headline=HEADLINE,
        kinds=KIND_NAMES,
    )
    outputs.write_bytes(output, page.encode())
    outputs.write_bytes(output.with_suffix(".csv"), table)
