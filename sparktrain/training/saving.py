"""The saved model's format: a folder with a JSON manifest and one safetensors file."""

from __future__ import annotations

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sparktrain.plain import from_plain, to_plain
from sparktrain.version import VERSION

FORMAT, FORMAT_VERSION = "sparktrain-model", 1
MANIFEST = "model.json"
_TENSORS = re.compile(r"tensors-[0-9a-f]{16}\.safetensors")


class Folder(Protocol):
    def names(self) -> list[str]:
        """What the folder holds; nothing if it does not exist."""

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, data: bytes) -> None: ...

    def delete(self, name: str) -> None: ...


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser()

    def names(self) -> list[str]:
        if self._path.is_file():
            raise NotADirectoryError(f"{self._path} is a file, but a model is a folder. Give the folder's path.")
        return os.listdir(self._path) if self._path.exists() else []

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        partial = self._path / f".{name}.partial"
        partial.write_bytes(data)
        partial.replace(self._path / name)

    def delete(self, name: str) -> None:
        (self._path / name).unlink()


def open_folder(path: str | os.PathLike[str]) -> Folder:
    text = os.fspath(path)
    if not re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):
        return LocalFolder(text)
    from sparktrain.spark.files import HadoopFolder

    return HadoopFolder(text)


def write(path: str | os.PathLike[str], parts: dict[str, Any], notes: dict[str, Any], *, overwrite: bool) -> None:
    """The tensors' file is named by its content and the manifest goes last, so a failed save spoils no earlier one."""
    from safetensors.numpy import save  # Executors need not have it.

    folder = open_folder(path)
    present = folder.names()
    if MANIFEST in present and not overwrite:
        raise FileExistsError(f"{os.fspath(path)} already holds a model. Pass overwrite=True, or choose another path.")
    tensors: dict[str, np.ndarray] = {}
    described = to_plain(parts, tensors)
    data = save(tensors)
    name = _tensors_name(data)
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "written_by": VERSION, "tensors": name}
    manifest = json.dumps({**header, "parts": described, "notes": notes})
    folder.write(name, data)
    folder.write(MANIFEST, manifest.encode())
    for stale in present:
        if _TENSORS.fullmatch(stale) and stale != name:
            folder.delete(stale)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    from safetensors.numpy import load

    folder, shown = open_folder(path), os.fspath(path)
    present = folder.names()
    if MANIFEST not in present:
        raise FileNotFoundError(f"{shown} has no {MANIFEST}. Give the folder that fitted.save wrote.")

    def damaged(cause: str) -> ValueError:
        return ValueError(f"The model in {shown} is damaged: {cause}. Copy the whole folder again, or save it again.")

    try:
        manifest = json.loads(folder.read(MANIFEST))
    except ValueError:
        raise damaged(f"{MANIFEST} is not JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{shown}/{MANIFEST} is not a sparktrain model. Give the folder that fitted.save wrote.")
    if manifest.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"The model in {shown} has format version {manifest.get('format_version')}, but sparktrain {VERSION} reads "
            f"version {FORMAT_VERSION}. Upgrade to sparktrain {manifest.get('written_by')} or later."
        )
    if manifest.get("tensors") not in present:
        raise damaged(f"{manifest.get('tensors')} is missing")
    data = folder.read(manifest["tensors"])
    if _tensors_name(data) != manifest["tensors"]:
        raise damaged(f"{manifest['tensors']} does not match its checksum")
    try:
        return from_plain(manifest["parts"], load(data)), manifest["notes"]
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(f"{MANIFEST} does not describe a model ({error})") from None


def _tensors_name(data: bytes) -> str:
    return f"tensors-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"
