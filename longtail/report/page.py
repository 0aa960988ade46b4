"""Putting the page together."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import jinja2

from longtail.console import printable
from longtail.errors import UserError
from longtail.report import diagnostics, gallery
from longtail.report.class_table import ClassTable, classes_as_csv
from longtail.report.comparison import RESAMPLES, check_comparable, compare
from longtail.report.files import check_report, check_table
from longtail.report.findings import findings
from longtail.report.operating_point import OperatingPoint
from longtail.report.paper_tables import TABLE_FORMATS
from longtail.report.saved_run import Analysis, SavedRun
from longtail.report.seeds import group_by_seed
from longtail.report.summary import summarize


class Section:
    """All that the page shows of one run. A part whose files have gone is left out, and says so."""

    def __init__(self, run: SavedRun, is_compared: bool) -> None:
        self.run, self.left_out = run, list[str]()
        self.analysis: Analysis | None = None
        self.point: OperatingPoint | None = None
        self.galleries: dict[str, list[gallery.Thumbnail]] = {}
        if run.last:
            with self._optional("The analysis of errors"):
                self.analysis = run.analyse(with_masks=is_compared)
        if self.analysis:
            self.point = OperatingPoint.of(run, self.analysis)
            with self._optional("The gallery"):
                self.galleries |= gallery.mistakes(self.analysis)
        object_centric = None
        part = "The sample of mosaics" if run.mosaic_stage else "The count of object-centric images"
        with self._optional(part), run.where_it_ran():
            object_centric = run.object_centric()
            if run.mosaic_stage:
                mosaics = gallery.sample_mosaics(run, object_centric)
                self.galleries["Mosaics and their boxes"] = mosaics
        self.findings = list(findings(run, self.analysis))
        self.chart = diagnostics.ap_by_stage(run) if run.results else None
        self.scores = list(summarize({name: [own] for name, own in run.checkpoints.items()}))
        self.bias = list(diagnostics.regression_bias(run, self.analysis))
        self.errors = list(diagnostics.errors(self.analysis)) if self.analysis else []
        self.table = ClassTable.of(run, self.analysis, self.point, object_centric)

    @contextmanager
    def _optional(self, part: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.left_out.append(f"{part} is left out. {error}")


def write_report(folders: Sequence[Path], output: Path, table: Path | None = None) -> None:
    """Writes the page, its table of classes beside it as CSV, and the scores to `table`."""
    outputs = check_report(output)
    table_outputs = check_table(table, output) if table else None
    runs = [SavedRun(folder) for folder in folders]
    if len({run.name for run in runs}) < len(runs):
        paths = list(map(str, folders))
        for number, (run, path) in enumerate(zip(runs, paths, strict=True), 1):
            run.name = path if paths.count(path) == 1 else f"{number}: {path}"
    groups = group_by_seed(runs)
    sections = {run.name: Section(run, is_compared=len(groups) > 1) for run in runs}

    summaries, differences = [], []
    if len(runs) > 1 or table:
        check_comparable(runs, [section.analysis for section in sections.values()])
        summaries = list(summarize({k: [run.final for run in own] for k, own in groups.items()}))
    analyses = {name: own.analysis for name, own in sections.items() if own.analysis}
    if len(analyses) == len(runs):
        by_group = {name: [analyses[run.name] for run in own] for name, own in groups.items()}
        differences = list(compare(by_group))
    csv = classes_as_csv(
        {name: section.table for name, section in sections.items()},
        {run.name: " ".join(run.notes) for run in runs},
    )
    page = _template().render(
        sections=sections,
        groups=groups,
        summaries=summaries,
        differences=differences,
        resamples=RESAMPLES,
        csv=csv,
    )
    outputs.write_bytes(output, page.encode())
    outputs.write_bytes(output.with_suffix(".csv"), csv)
    if table and table_outputs:
        table_outputs.write_bytes(table, TABLE_FORMATS[table.suffix.lower()](summaries))


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("longtail.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("page.html")
