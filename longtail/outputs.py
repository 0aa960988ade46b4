"""A command's output files. It replaces or deletes only those that it wrote, and never an input.

Each command keeps a hidden manifest in its output folder, with one line for each file that it has
written: the relative name, the size and a hash. A file is the command's own while it matches a
line, so the folder can be moved or copied, and a file that the user edits becomes the user's. The
line is added before the file gets its name, so a kill leaves no file unaccounted for.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from longtail.errors import UserError
from longtail.files import atomic_write, draft_of, synced

_Name = str | bytes | os.PathLike[str]
_HEADER = b"# The files that longtail wrote here, and so may replace."


class _Version(NamedTuple):
    size: int
    sha256: str
    grows: bool
    """Whether the file is a log, of which `size` and `sha256` describe only the beginning."""

    @staticmethod
    def of(path: Path, grows: bool = False) -> "_Version":
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return _Version(file.tell(), digest, grows and file.tell() > 0)

    def matches(self, path: Path) -> bool:
        if not self.grows:
            return path.stat().st_size == self.size and _Version.of(path) == self
        with path.open("rb") as file:
            return hashlib.sha256(file.read(self.size)).hexdigest() == self.sha256


class Outputs:
    """The files that one command writes in `folder` and below it.

    >>> outputs = Outputs(folder, "predict", inputs=images)
    >>> outputs.check([folder / "predictions.json"])  # before any work
    >>> outputs.write_bytes(folder / "predictions.json", content)
    >>> outputs.remove_stale()  # what an earlier call wrote, and this one did not

    Args:
        command: names the manifest. One command never replaces another's files.
        inputs: files that must survive, even if this command wrote them.
        option: what the user changes to write somewhere else, for messages.
        durable: whether each write waits for the disk, and so survives a power cut too.
    """

    def __init__(
        self,
        folder: Path,
        command: str,
        inputs: Iterable[_Name] = (),
        option: str = "--output",
        durable: bool = True,
    ) -> None:
        self.folder, self.command, self.option = folder, command, option
        self._manifest = folder / f".longtail-{command}"
        self._open: Callable[[Path, str], Any] = synced if durable else open
        self._inputs: set[tuple[int, int]] = set()
        self._written: dict[str, _Version] = {}
        self._adopted: list[tuple[str, _Version]] = []  # not yet in the manifest
        self.protect(inputs)
        self._read_manifest()

    def protect(self, inputs: Iterable[_Name]) -> None:
        """Adds to the inputs, which are known under any spelling and through any link."""
        self._inputs |= {_file_id(path) for path in inputs if os.path.exists(path)}

    def recorded(self) -> list[Path]:
        """The files that the command has written, whatever is there now."""
        return [self.folder / name for name in self._versions]

    def has_record(self, path: Path) -> bool:
        """Whether the command has written a file of this name, whatever is there now."""
        return self._name(path) in self._versions

    def owns(self, path: Path) -> bool:
        """Whether `path` is a file that the command wrote, as it wrote it."""
        versions = self._versions.get(self._name(path))
        if not versions or path.is_symlink() or not path.is_file():
            return False
        return any(version.matches(path) for version in versions)

    def adopt(self, paths: Iterable[Path], grows: bool = False) -> None:
        """Takes over files that the caller has recognised as the command's, by their content.

        This is for output with no manifest, such as the first release's. A name that has a record
        is passed over, since the record decides. Nothing is saved until the next write.
        """
        for path in paths:
            if path.is_file() and not self.has_record(path):
                name, version = self._name(path), _Version.of(path, grows)
                self._adopted.append((name, version))
                self._versions[name] = {version}

    def check(self, paths: Iterable[Path]) -> None:
        """Raises a UserError unless every one of `paths` may be written."""
        parents = set()
        for path in paths:
            parents.add(path.parent)
            if not os.path.lexists(path):
                continue
            if self._is_input(path):
                raise UserError(f"{path} is an input. Choose another {self.option}.")
            if not self.owns(path):
                self._read_manifest()  # another process or object may have written it
                if not self.owns(path):
                    raise self._refusal(path)
        for parent in parents:
            nearest = next(path for path in (parent, *parent.parents) if os.path.lexists(path))
            if not nearest.is_dir():
                raise UserError(f"{nearest} is not a folder. Choose another {self.option}.")
            if not os.access(nearest, os.W_OK):
                raise UserError(f"Cannot write to {nearest}. Choose another {self.option}.")

    @contextmanager
    def write(self, path: Path, grows: bool = False) -> Iterator[BinaryIO]:
        """A file that becomes `path` once it is whole. With `grows`, it may be appended to."""
        self.check([path])
        with draft_of(path) as draft:
            with self._open(draft, "wb") as file:
                yield file
            self.move_in(draft, path, grows)

    def write_bytes(self, path: Path, content: bytes) -> None:
        with self.write(path) as file:
            file.write(content)

    def append(self, path: Path, content: bytes) -> None:
        """Adds to a log, which is known by its beginning."""
        self.check([path])
        versions = self._versions.get(self._name(path), ())
        if path.exists() and any(version.grows and version.matches(path) for version in versions):
            with path.open("ab") as file:
                file.write(content)
        else:
            earlier = path.read_bytes() if path.exists() else b""
            with self.write(path, grows=True) as file:
                file.write(earlier + content)

    def move_in(self, source: Path, path: Path, grows: bool = False) -> None:
        """Renames `source`, which the command made on the same file system, to `path`."""
        self.check([path])
        version = _Version.of(source, grows)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._record([*self._adopted, (self._name(path), version)])
        source.replace(path)
        self._written[self._name(path)] = version

    def remove(self, path: Path) -> bool:
        """Deletes `path` if it is the command's own and no input, and says whether it did."""
        if not self.owns(path) or self._is_input(path):
            return False
        if self._adopted:  # the file that they were recognised by may be this one
            self._record(self._adopted)
        path.unlink()
        return True

    def remove_stale(self, keep: Iterable[Path] = ()) -> None:
        """Deletes the command's files, except `keep` and those written through this object."""
        self.remove_all([*keep, *(self.folder / name for name in self._written)])

    def remove_all(self, keep: Iterable[Path] = ()) -> None:
        """Deletes the command's files, except `keep`, and the sub-folders that this empties."""
        self._read_manifest()
        for name in self._versions.keys() - set(map(self._name, keep)):
            if self.remove(self.folder / name):
                with suppress(OSError):  # the first folder that is not empty ends it
                    for parent in Path(name).parents[:-1]:
                        (self.folder / parent).rmdir()
        present = [
            (name, version)
            for name, versions in self._versions.items()
            if os.path.exists(self.folder / name)
            for version in ([self._written[name]] if name in self._written else versions)
        ]
        if self._manifest.exists():
            with atomic_write(self._manifest) as file:
                file.write(_HEADER + _lines(present))

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self.folder)

    def _is_input(self, path: Path) -> bool:
        return path.exists() and _file_id(path) in self._inputs

    def _refusal(self, path: Path) -> UserError:
        reason = "has changed since longtail wrote it"
        if not self.has_record(path):
            reason = "exists, and is not this command's own output"
        return UserError(f"{path} {reason}. Move it, or choose another {self.option}.")

    def _read_manifest(self) -> None:
        self._versions: dict[str, set[_Version]] = {}
        header, *lines = (
            self._manifest.read_bytes().split(b"\n") if self._manifest.is_file() else [_HEADER]
        )
        if header.strip() != _HEADER:
            raise self._refusal(self._manifest)
        for line in lines:
            with suppress(ValueError):  # a line that a kill cut short
                name, *version = json.loads(line)
                if not Path(name).is_absolute() and ".." not in Path(name).parts:
                    self._versions.setdefault(name, set()).add(_Version(*version))
        for name, adopted in self._adopted:
            self._versions.setdefault(name, set()).add(adopted)

    def _record(self, entries: list[tuple[str, _Version]]) -> None:
        if not self._manifest.exists():
            with atomic_write(self._manifest) as file:
                file.write(_HEADER)
        with self._open(self._manifest, "ab") as file:
            file.write(_lines(entries))
        for name, version in entries:
            self._versions.setdefault(name, set()).add(version)
        self._adopted = []


def _lines(entries: Iterable[tuple[str, _Version]]) -> bytes:
    """Each begins with its line break, so that it stands apart from a line that was cut short."""
    return "".join(f"\n{json.dumps([name, *version])}" for name, version in entries).encode()


def _file_id(path: _Name) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
