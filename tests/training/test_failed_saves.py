"""A save that fails leaves nothing behind, and spoils no earlier model."""

import resource
from contextlib import contextmanager

import numpy as np
import pytest

from sparktrain.api.folders import open_folder
from sparktrain.storage import model_format

SMALL, LARGE = 10, 100_000


@contextmanager
def files_of_at_most(size):
    """As on a full disk, a write fails part of the way through."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def save(path, values=SMALL, notes=SMALL):
    model_format.write(open_folder(path), {"array": np.ones(values)}, {"text": "x" * notes}, overwrite=True)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("sizes", [(LARGE, SMALL), (SMALL + 1, LARGE), (SMALL, LARGE)])
@pytest.mark.parametrize("name", ["new", "empty", "earlier"])
def test_a_full_disk_leaves_all_as_it_was(tmp_path, name, sizes):
    save(tmp_path / "earlier")
    (tmp_path / "empty").mkdir()
    before = contents(tmp_path)
    with pytest.raises(OSError, match="too large"), files_of_at_most(LARGE // 2):
        save(tmp_path / name, *sizes)
    assert contents(tmp_path) == before


def test_a_save_removes_what_a_killed_one_left(tmp_path):
    (tmp_path / f".tensors-{'0' * 16}.safetensors.partial").touch()
    save(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]
