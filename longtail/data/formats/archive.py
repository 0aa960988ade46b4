"""Unpacking a zipped dataset, once, into the cache."""

import lzma
import shutil
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile, ZipInfo

from longtail.data.cache_entries import entry_folder, filling
from longtail.errors import UserError

MAX_EXPANSION = 100  # times the zip's own size
ALWAYS_ALLOWED_BYTES = 2**28
MAX_MEMBERS = 5_000_000
_UTF8_FLAG = 0x800


def unpacked(path: Path) -> Path:
    """The folder that holds the zip's files. If they are all in one folder, it is that one."""
    folder = entry_folder("archives", str(path.resolve()), [str(path)])
    if not folder.is_dir():
        try:
            with ZipFile(path) as archive:
                members = _checked_members(path, archive)
                with filling(folder) as partial:
                    _extract(path, archive, members, partial)
        except (BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
            raise UserError(f"Cannot unpack {path}: {error}.") from error
    inside = [p for p in folder.iterdir() if p.name != "__MACOSX" and not p.name.startswith(".")]
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else folder


def _checked_members(path: Path, archive: ZipFile) -> dict[PurePosixPath, ZipInfo]:
    """zipfile reads no more than a member's stated size, so the stated sizes bound the whole."""
    members = archive.infolist()
    limit = max(MAX_EXPANSION * path.stat().st_size, ALWAYS_ALLOWED_BYTES)
    if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > limit:
        raise UserError(
            f"{path} holds more than the limit of {limit:,} bytes or {MAX_MEMBERS:,} files. "
            "If you trust it, unpack it yourself and give the folder."
        )
    files = {}
    for member in members:
        text = member.filename.replace("\\", "/")  # as PowerShell writes them
        if not member.flag_bits & _UTF8_FLAG:
            with suppress(UnicodeError):  # macOS writes UTF-8 and does not say so
                text = text.encode("cp437").decode()
        name = PurePosixPath(text)
        if name.is_absolute() or ".." in name.parts:
            raise UserError(f"{path} holds {name}, which would be unpacked outside its folder.")
        if not text.endswith("/"):
            files[name] = member
    return files


def _extract(
    path: Path, archive: ZipFile, members: dict[PurePosixPath, ZipInfo], folder: Path
) -> None:
    """Writes plain files only, so no link can lead a later member out of `folder`."""
    size = sum(member.file_size for member in members.values())
    if size > shutil.disk_usage(folder).free:
        raise UserError(
            f"{path} needs {size:,} bytes in {folder.parent}, which has too little room. "
            "XDG_CACHE_HOME moves the cache."
        )
    for name, member in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, (folder / name).open("wb") as target:
            shutil.copyfileobj(source, target)
