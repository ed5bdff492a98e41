"""Saving respects what the file system says about the file that it replaces."""

import os
import sys

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.files.atomic import replacing

posix = pytest.mark.skipif(sys.platform == "win32", reason="It needs POSIX modes and links.")
ONNX_GRAPH = [(0, "graph"), (1, "onnx.relu")]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".safetensors", ".onnx"])
def test_a_read_only_file_is_not_replaced(suffix, tmp_path):
    (file := tmp_path / f"best{suffix}").write_text("precious")
    file.chmod(0o444)
    with pytest.raises(PermissionError, match=rf"read-only.*best\{suffix}"):
        wb.save(wb.build(ONNX_GRAPH), file, example=torch.ones(1, 2))
    assert file.read_text() == "precious"
    assert list(tmp_path.iterdir()) == [file]


@posix
def test_a_link_stays_and_its_file_decides(tmp_path):
    (file := tmp_path / "real").write_text("old")
    (link := tmp_path / "m.csv").symlink_to(file)
    file.chmod(0o400)
    with pytest.raises(PermissionError):
        wb.save(nn.ReLU(), link)
    file.chmod(0o640)
    wb.save(nn.ReLU(), link)
    assert link.is_symlink()
    assert "relu" in file.read_text()
    assert file.stat().st_mode & 0o777 == 0o640


@posix
def test_the_owner_and_group_stay_and_the_time_moves_on(tmp_path):
    (file := tmp_path / "m.safetensors").touch()
    owner = (1234, 5678) if os.getuid() == 0 else (os.getuid(), [os.getgid(), *os.getgroups()][-1])
    os.chown(file, *owner)
    os.utime(file, (0, 0))
    wb.save(nn.Linear(1, 1), file)
    assert (file.stat().st_uid, file.stat().st_gid) == owner
    assert file.stat().st_mtime > 0


def test_a_new_file_gets_the_rights_that_its_folder_gives(tmp_path, monkeypatch):
    modes, mkdir = [], os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode: (modes.append(mode), mkdir(path, mode)))
    wb.save(nn.Linear(1, 1), file := tmp_path / "m.safetensors")
    (plain := tmp_path / "plain").touch()
    assert modes == [0o777]  # Windows makes a folder of mode 0o700 owner-only, with all in it.
    assert file.stat().st_mode == plain.stat().st_mode


@posix
def test_other_users_cannot_read_a_draft(tmp_path):
    with replacing(tmp_path / "m.csv") as draft:
        assert not draft.parent.stat().st_mode & 0o077


def test_a_path_of_another_type_is_refused():
    with pytest.raises(wb.TableError, match="not int"):
        wb.save(nn.ReLU(), 3)


def test_a_folder_in_the_way_or_a_missing_one_is_named(tmp_path):
    (tmp_path / "m.csv").mkdir()
    with pytest.raises(IsADirectoryError, match=r"m\.csv'"):
        wb.save(nn.ReLU(), tmp_path / "m.csv")
    with pytest.raises(FileNotFoundError, match="absent'"):
        wb.save(nn.ReLU(), tmp_path / "absent" / "m.csv")
