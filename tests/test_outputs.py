import shutil
from pathlib import Path

import pytest

from longtail.errors import UserError
from longtail.outputs import Outputs


@pytest.fixture
def folder(tmp_path):
    """Holds a.txt and deep/er/b.txt, which the command "test" wrote."""
    outputs = Outputs(tmp_path / "out", "test")
    outputs.write_bytes(outputs.folder / "a.txt", b"ours")
    outputs.write_bytes(outputs.folder / "deep/er/b.txt", b"ours too")
    return outputs.folder


def test_a_copied_folder_is_still_the_commands_own(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    outputs = Outputs(copy, "test")
    outputs.write_bytes(copy / "a.txt", b"new")
    outputs.remove_all(keep=[copy / "a.txt"])
    assert sorted(path.name for path in copy.iterdir()) == [".longtail-test", "a.txt"]
    assert Outputs(copy, "test").owns(copy / "a.txt")


@pytest.mark.parametrize("name", ["a.txt", "new.txt", ".longtail-test"])
def test_a_users_file_is_neither_replaced_nor_deleted(folder, name):
    (folder / name).write_bytes(b"mine")  # as long as ours
    with pytest.raises(UserError, match=name):
        Outputs(folder, "test").write_bytes(folder / name, b"new")
    if name != ".longtail-test":
        Outputs(folder, "test").remove_all()
    assert (folder / name).read_bytes() == b"mine"


def test_what_else_is_in_the_way_is_named(folder):
    (folder / "link").symlink_to("nowhere")
    for name in ("link", "deep", "a.txt/below"):
        with pytest.raises(UserError, match=name.split("/")[0]):
            Outputs(folder, "test").check([folder / name])
    with pytest.raises(UserError, match="not this command's"):
        Outputs(folder, "another").check([folder / "a.txt"])


def test_an_input_survives_under_any_spelling(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder / "a.txt")
    outputs = Outputs(folder, "test", inputs=[tmp_path / "link"])
    with pytest.raises(UserError, match="is an input"):
        outputs.check([folder / "a.txt"])
    outputs.remove_all()
    assert (folder / "a.txt").exists()


def test_a_kill_at_any_point_leaves_the_files_known(folder, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda *_: 1 / 0)
        Outputs(folder, "test").write_bytes(folder / "a.txt", b"never named")
    with (folder / ".longtail-test").open("ab") as manifest:
        manifest.write(b'\n["c.txt", 4, "ab')
    Outputs(folder, "test").write_bytes(folder / "c.txt", b"later")
    assert all(Outputs(folder, "test").owns(folder / name) for name in ("a.txt", "c.txt"))


def test_a_log_is_known_by_its_beginning(folder):
    log = folder / "log.txt"
    for line in (b"", b"one\n", b"two\n"):
        Outputs(folder, "test").append(log, line)
    assert log.read_bytes() == b"one\ntwo\n"
    log.write_bytes(b"my own notes\n")
    with pytest.raises(UserError, match=r"log\.txt has changed"):
        Outputs(folder, "test").append(log, b"three\n")


def test_only_a_file_with_no_record_is_adopted(folder):
    for name in ("a.txt", "old.txt"):
        (folder / name).write_bytes(b"something")
    outputs = Outputs(folder, "test")
    outputs.adopt([folder / "a.txt", folder / "old.txt"])
    outputs.remove_all()
    assert (folder / "a.txt").exists() and not (folder / "old.txt").exists()
