"""The report's files: the page, its table of classes beside it, and a table of scores."""

import base64
from collections.abc import Iterator
from pathlib import Path

from longtail.errors import UserError
from longtail.outputs import Outputs
from longtail.report.paper_tables import TABLE_FORMATS

_TITLE_END = " · longtail</title>".encode()
_CSV_HEADER = b"\xef\xbb\xbfrun,class,group,training images,training objects,object-centric "


def check_report(page: Path) -> Outputs:
    """Raises a UserError unless the page and its CSV may be written. Returns their writer."""
    outputs, table = Outputs(page.parent, "report"), page.with_suffix(".csv")
    if not (outputs.has_record(page) or outputs.has_record(table)):
        outputs.adopt(_earlier_report(page, table))
    outputs.check([page, table])
    return outputs


def check_table(table: Path, page: Path) -> Outputs:
    """The same for a table of scores."""
    if table.suffix.lower() not in TABLE_FORMATS:
        raise UserError(f"--table must end in {' or '.join(TABLE_FORMATS)}, and {table} does not.")
    if table.resolve() == page.with_suffix(".csv").resolve():
        raise UserError(
            f"{table} is the name of {page}'s table of classes. Choose another --table."
        )
    outputs = Outputs(table.parent, "table", option="--table")
    outputs.check([table])
    return outputs


def _earlier_report(page: Path, table: Path) -> Iterator[Path]:
    """Recognises a report that has no manifest. The page holds a copy of its CSV."""
    html, csv = (path.read_bytes() if path.is_file() else b"" for path in (page, table))
    is_page = _TITLE_END in html and html.endswith(b"</script>\n</body>\n</html>")
    if is_page:
        yield page
    if csv.startswith(_CSV_HEADER) and (not is_page or b',%s"' % base64.b64encode(csv) in html):
        yield table
