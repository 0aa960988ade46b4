"""The table of scores as Markdown, LaTeX or CSV."""

import re
from collections.abc import Callable, Iterator, Sequence

from longtail.console import printable
from longtail.report.spreadsheet import Cell, as_csv
from longtail.report.summary import Summary

_SPREAD = "Mean ± sample standard deviation over seeds."
_LATEX_SYMBOLS = {
    **{symbol: "\\" + symbol for symbol in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def _markdown(summaries: Sequence[Summary]) -> bytes:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _one_line(text))

    lines = []
    for summary in summaries:
        header, *rows = _cells(summary, escape, "<sup>{}</sup>")
        rule = [":--", ":--", *["--:"] * (len(header) - 2)]
        lines += [escape(_caption(summary)), ""]
        lines += [*(f"| {' | '.join(row)} |" for row in (header, rule, *rows)), ""]
        for mark, note in summary.notes.items():
            lines += [f"<sup>{mark}</sup> {escape(note)}", ""]
    return "\n".join(lines).encode()


def _latex(summaries: Sequence[Summary]) -> bytes:
    def escape(text: str) -> str:
        return _one_line(text).translate(str.maketrans(_LATEX_SYMBOLS))

    lines = [r"% Needs \usepackage{booktabs}."]
    for summary in summaries:
        header, *rows = _cells(summary, escape, "$^{{{}}}$")
        notes = [f"$^{{{mark}}}$~{escape(note)}" for mark, note in summary.notes.items()]
        lines += [r"\begin{table*}", r"\centering\footnotesize\setlength{\tabcolsep}{3pt}"]
        lines += [rf"\begin{{tabular}}{{ll{'r' * (len(header) - 2)}}}", r"\toprule"]
        lines.append(" & ".join(header) + r" \\")
        for number, row in enumerate(rows):
            if number == 0 or row[0] != rows[number - 1][0]:
                lines.append(r"\midrule")
            lines.append(" & ".join(row) + r" \\")
        caption = " ".join([escape(_caption(summary)), *notes])
        lines += [r"\bottomrule", r"\end{tabular}", rf"\caption{{{caption}}}", r"\end{table*}", ""]
    return "\n".join(lines).encode()


def _csv(summaries: Sequence[Summary]) -> bytes:
    """Means and deviations are numbers, in columns of their own."""
    metrics = list(dict.fromkeys(key for summary in summaries for key in summary.metrics))
    columns = [title for key in metrics for title in (key, f"{key} std")]
    rows: list[Sequence[Cell]] = [["test set", "kind", "run", "seeds", *columns, "notes"]]
    for summary in summaries:
        for row in summary.rows:
            figures = dict(zip(summary.metrics, row.figures, strict=True))
            values = [value for key in metrics for value in figures.get(key) or (None, None)]
            notes = " ".join(summary.notes[mark] for mark in row.marks)
            rows.append([summary.dataset, row.kind, row.name, row.seeds, *values, notes])
    return as_csv(rows)


TABLE_FORMATS = {".md": _markdown, ".tex": _latex, ".csv": _csv}


def _cells(summary: Summary, escape: Callable[[str], str], raised: str) -> Iterator[list[str]]:
    """The header, and then the rows. `raised` formats the marks of a row's notes."""
    yield ["", "run", "seeds", *map(escape, summary.metrics)]
    for row in summary.rows:
        marks = raised.format(",".join(row.marks)) if row.marks else ""
        figures = [escape(str(figure or "n/a")) for figure in row.figures]
        yield [row.kind, escape(row.name) + marks, str(row.seeds), *figures]


def _caption(summary: Summary) -> str:
    caption = f"Results on {summary.dataset}."
    return f"{caption} {_SPREAD}" if summary.has_repeats else caption


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")
