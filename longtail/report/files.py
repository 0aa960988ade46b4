"""The report's files: the page, and its table of classes beside it."""

import base64
from collections.abc import Iterator
from pathlib import Path

from longtail.outputs import Outputs

_CSV_HEADER = b"\xef\xbb\xbfrun,class,group,training images,training objects,object-centric "


def check_report(page: Path) -> Outputs:
    """Raises a UserError unless the page and its CSV may be written. Returns their writer."""
    outputs, table = Outputs(page.parent, "report"), page.with_suffix(".csv")
    if not (outputs.has_record(page) or outputs.has_record(table)):
        outputs.adopt(_earlier_report(page, table))
    outputs.check([page, table])
    return outputs


def _earlier_report(page: Path, table: Path) -> Iterator[Path]:
    """Recognises a report that has no manifest. The page holds a copy of its CSV."""
    html, csv = (path.read_bytes() if path.is_file() else b"" for path in (page, table))
    is_page = " · longtail</title>".encode() in html and html.endswith(
        b"</script>\n</body>\n</html>"
    )
    if is_page:
        yield page
    if csv.startswith(_CSV_HEADER) and (not is_page or b',%s"' % base64.b64encode(csv) in html):
        yield table
