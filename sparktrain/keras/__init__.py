"""Train a compiled Keras 3 model, on Keras's torch backend."""

import os

from sparktrain.errors import needing

os.environ.setdefault("KERAS_BACKEND", "torch")  # Keras reads it once, when it is first imported.

with needing("torch", "sparktrain.keras"), needing("keras", "sparktrain.keras"):
    from sparktrain.keras.model import KerasModel

__all__ = ["KerasModel"]
