"""Write one HTML page on where a run loses its AP, or on how several runs differ."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from longtail.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN_DIR",
        help="those that differ only in seed are averaged, and later ones compared with the first",
    )
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="default: the run's report.html, or for several ./comparison.html",
    )
    add(
        "--table",
        type=Path,
        metavar="FILE",
        help="also write the scores as .md, .tex or .csv, with mean ± deviation over seeds",
    )


def run(args: Namespace) -> None:
    output = args.output or (
        Path("comparison.html") if args.runs[1:] else args.runs[0] / "report.html"
    )
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output must name an .html file, not {output}.")

    from longtail.report import write_report

    write_report(args.runs, output, args.table)
    print(f"The report is {output}.")
    if args.table:
        print(f"The table is {args.table}.")
