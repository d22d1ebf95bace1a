"""The saved model's format: a folder with a JSON manifest and one safetensors file."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from sparktrain.errors import Advice, Message
from sparktrain.serialization import deserialize, serialize
from sparktrain.storage.folders import DamagedError, Folder
from sparktrain.version import VERSION

FORMAT, FORMAT_VERSION = "sparktrain-model", 7
MANIFEST = "model.json"
_GIVE_A_MODEL = Advice("Give the folder that fitted.save wrote.", "Give the folder that sparktrain train wrote.")
_SEAL = b', "checksum": "'  # The manifest's last entry, which covers all the bytes before it.
_TENSORS = re.compile(r"\.?tensors-[0-9a-f]{16}\.safetensors(\.partial)?")  # A killed save leaves a partial one.


def files_of(parts: Mapping[str, object], notes: Mapping[str, object]) -> dict[str, bytes]:
    """The tensors' file is named by its content and the manifest goes last, so a failed save spoils no earlier one."""
    from safetensors.numpy import save  # Executors need not have it.

    tensors: dict[str, np.ndarray] = {}
    described = serialize(parts, tensors)
    # safetensors writes wrong bytes for a strided array.
    data = save({name: np.asarray(tensor, order="C") for name, tensor in tensors.items()})
    name = _tensors_name(data)
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "written_by": VERSION, "tensors": name}
    manifest = json.dumps({**header, "parts": described, "notes": _as_json(notes)}).encode()[:-1]
    return {name: data, MANIFEST: manifest + _SEAL + f'{_digest(manifest)}"}}'.encode()}


def _as_json(value: object) -> object:
    """Callbacks may add keys and values of their own to the history."""
    if isinstance(value, dict):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return _as_json(value.tolist()) if hasattr(value, "tolist") else str(value)


def write(folder: Folder, parts: Mapping[str, object], notes: Mapping[str, object], *, overwrite: bool) -> None:
    present = folder.names()
    if MANIFEST in present and not overwrite:
        raise FileExistsError(f"{folder.path} already holds a model. Pass overwrite=True, or choose another path.")
    files = files_of(parts, notes)
    is_new = not folder.exists()
    try:
        for name, data in files.items():
            folder.write(name, data)
    except BaseException:
        with suppress(Exception):  # The storage may be gone, and the first error says why.
            _undo(folder, files, present, is_new)
        raise
    for stale in folder.names():
        if _TENSORS.fullmatch(stale) and stale in present and stale not in files:
            folder.delete(stale)


def _undo(folder: Folder, files: dict[str, bytes], before: list[str], is_new: bool) -> None:
    now = folder.names()
    if MANIFEST in now and folder.read(MANIFEST) == files[MANIFEST]:  # Only an interrupt comes so late.
        return
    for name in (files.keys() & now) - set(before):
        folder.delete(name)
    if is_new and not folder.names():
        folder.delete("")


def read(folder: Folder) -> tuple[dict[str, Any], dict[str, Any]]:
    from safetensors.numpy import load

    present = folder.names()
    if MANIFEST not in present:
        raise FileNotFoundError(Message(f"{folder.path} has no {MANIFEST}. ", _GIVE_A_MODEL))

    def damaged(cause: str) -> DamagedError:
        return DamagedError(
            f"The model in {folder.path} is damaged: {cause}. Copy the whole folder again, or save it again."
        )

    text = folder.read(MANIFEST)
    try:
        manifest = json.loads(text)
    except ValueError:
        raise damaged(f"{MANIFEST} is not JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise DamagedError(Message(f"{folder.path}/{MANIFEST} is not a sparktrain model. ", _GIVE_A_MODEL))
    if "checksum" in manifest and manifest["checksum"] != _digest(text.rpartition(_SEAL)[0]):
        raise damaged(f"{MANIFEST} does not match its checksum")
    if manifest.get("format_version") not in range(1, FORMAT_VERSION + 1):  # A new field's default is the old way.
        raise ValueError(
            f"The model in {folder.path} has format version {manifest.get('format_version')}, but sparktrain "
            f"{VERSION} reads up to version {FORMAT_VERSION}. "
            f"Upgrade to sparktrain {manifest.get('written_by')} or later."
        )
    if manifest.get("tensors") not in present:
        raise damaged(f"{manifest.get('tensors')} is missing")
    data = folder.read(manifest["tensors"])
    if _tensors_name(data) != manifest["tensors"]:
        raise damaged(f"{manifest['tensors']} does not match its checksum")
    try:
        tensors, data = load(data), b""  # A large model is not held a third time.
        return deserialize(manifest["parts"], tensors), manifest["notes"]
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(f"{MANIFEST} does not describe a model ({error})") from None


def _tensors_name(data: bytes) -> str:
    return f"tensors-{_digest(data)}.safetensors"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
