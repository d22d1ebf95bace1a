"""Reads the pickles in saved models and pipelines, for a user who has said that they may run."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        """A pickle names the file that held a class when it was written. Only the class's own name is fixed."""
        try:
            return super().find_class(module, name)
        except (ModuleNotFoundError, AttributeError):
            if not module.startswith("sparktrain."):
                raise
            for own, loaded in list(sys.modules.items()):
                if own.startswith("sparktrain.") and getattr(vars(loaded).get(name), "__module__", None) == own:
                    return vars(loaded)[name]
            raise


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
