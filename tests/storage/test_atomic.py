import os

import pytest

from trtparity.storage import atomic
from trtparity.storage.atomic import replacing


@pytest.fixture(params=["unnamed", "named"], autouse=True)
def temporary_file(request, monkeypatch):
    """Each test also runs as on a system that has no unnamed files."""
    if request.param == "named":
        monkeypatch.setattr(atomic, "_unnamed_file", lambda folder: None)
    return request.param


def write(path, content, then=None):
    with replacing(path) as file:
        file.write(content)
        if then:
            raise then


def test_a_replaced_file_keeps_its_links_and_its_permissions(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    write(path, b"old")
    path.chmod(0o640)
    link.symlink_to(path)
    write(link, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o640)
    assert link.is_symlink()
    assert sorted(tmp_path.iterdir()) == [path, link]


def test_an_interrupted_write_leaves_the_old_file_and_no_other(tmp_path):
    write(tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "file", b"new", then=KeyboardInterrupt)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_an_error_names_the_path_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing/file'"):
        write(tmp_path / "missing" / "file", b"new")
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        write(tmp_path, b"new")


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe, b"new")
        assert reader.read() == b"new"
    assert pipe.is_fifo()


@pytest.mark.parametrize("name", ["new/", "new/.", "new/.."])
def test_a_folder_is_not_taken_for_a_file(name, tmp_path):
    with pytest.raises(IsADirectoryError, match="add the file's name"):
        write(f"{tmp_path}/{name}", b"new")
    assert not any(tmp_path.iterdir())


def test_a_killed_process_would_leave_nothing(temporary_file, tmp_path):
    if temporary_file == "named" or (probe := atomic._unnamed_file(tmp_path)) is None:
        pytest.skip("only an unnamed file goes with its process")
    with probe, replacing(tmp_path / "file") as file:
        file.write(b"new")
        file.flush()
        assert not any(tmp_path.iterdir())
    assert (tmp_path / "file").read_bytes() == b"new"
