"""What train and evaluate give back: figures on stdout, and the report."""

from __future__ import annotations

import json
import math
import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparktrain.errors import needing
from sparktrain.storage.folders import is_uri


def require_writable(flag: str, path: str) -> None:
    """Refuse a path on the driver that cannot be written. It need not exist yet."""
    place = Path(path).expanduser().absolute()
    nearest = next(parent for parent in place.parents if parent.exists())
    if not nearest.is_dir() or not os.access(place if place.exists() else nearest, os.W_OK):
        raise PermissionError(f"{flag} {path} cannot be written, as {nearest} is no folder that you may write in.")


def check_report(args: Namespace) -> None:
    if args.report is None:
        return
    with needing("matplotlib", "--report"):
        import matplotlib  # noqa: F401
    if is_uri(args.report) or Path(args.report).is_dir():
        raise ValueError(f"--report needs the name of a local file, but got {args.report}.")
    if Path(args.report).expanduser().exists() and not args.overwrite:
        raise FileExistsError(f"--report {args.report} already exists. Pass --overwrite, or choose another path.")
    if not args.report.lower().endswith((".html", ".htm")):
        raise ValueError(f"--report writes a web page, but got {args.report}. End the name in .html.")
    require_writable("--report", args.report)


def show(results: Mapping[str, object], *, as_json: bool) -> None:
    known = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in results.items()
    }
    if as_json:
        print(json.dumps(known, default=str))
        return
    for name, value in known.items():
        print(f"{name:{max(map(len, known)) + 2}}{f'{value:.6g}' if isinstance(value, float) else value}")


def show_table(table: Any, *, as_json: bool) -> None:
    """Print a pandas frame, as JSON with an object for each row."""
    if as_json:
        print(table.to_json(orient="records", date_format="iso", double_precision=15, default_handler=str))
    else:
        print(table.to_string(index=False, float_format="{:.6g}".format))
