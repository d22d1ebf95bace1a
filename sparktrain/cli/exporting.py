"""``sparktrain export``, which needs no Spark."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from sparktrain.api.loading import load
from sparktrain.storage.folders import is_uri


def export(args: Namespace) -> None:
    if is_uri(args.saved):
        raise ValueError(f"export reads a local folder, but the model is at {args.saved}. Copy it to this machine.")
    if Path(args.out).expanduser().exists() and not args.overwrite:
        raise FileExistsError(f"{args.out} exists. Pass --overwrite, or choose another --out.")
    print(load(args.saved, trust=args.trust).to_onnx(args.out, preprocessed=args.preprocessed))
