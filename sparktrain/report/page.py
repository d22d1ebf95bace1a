"""The report: one HTML page that runs no script and asks the network for nothing."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sparktrain.inference.trained_model import TrainedModel
from sparktrain.report import plots, summary
from sparktrain.report.advice import advice
from sparktrain.report.markup import Markup, note, tag
from sparktrain.report.timing import Timing
from sparktrain.storage.folders import LocalFolder
from sparktrain.training.evaluation import Evaluation

_MOST_CLASSES = 20
_HEAD = """<meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,"><title>sparktrain report</title><style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2530; background: white; max-width: 960px; margin: 24px auto;
  padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 20px } h2 { font-size: 17px; margin: 26px 0 8px; border-bottom: 1px solid #dde1e7 }
svg { width: 100%; height: auto } table { border-collapse: collapse; overflow-wrap: normal }
td, th { padding: 3px 10px } details, .wide { overflow-x: auto; margin: 8px 0 } summary { cursor: pointer }
.tiles { display: flex; flex-wrap: wrap; gap: 8px; margin: 8px 0 } .tiles b { display: block; font-size: 19px }
.tiles div { background: #f2f4f7; border-radius: 6px; padding: 6px 14px; font-size: 13px }
.matrix td { text-align: right; min-width: 40px } .note { color: #5b6675; font-size: 13px }
.bar { display: flex; height: 22px; border-radius: 4px; overflow: hidden }
</style>"""


def write_page(
    path: str | os.PathLike[str], fitted: TrainedModel, given: Evaluation | None, sections: Iterable[Markup] = ()
) -> Path:
    """Write the report and return its path. It shows the ``given`` evaluation, or else the fit's validation."""
    shown = (fitted.evaluation, "the validation rows") if given is None else (given.details(), "the given rows")
    text, file = _page(fitted, *shown, sections), Path(path).expanduser()
    LocalFolder(str(file.parent)).write(file.name, text.encode())
    return file


def _page(fitted: TrainedModel, evaluation: Mapping[str, Any] | None, source: str, sections: Iterable[Markup]) -> str:
    timing = Timing.of(fitted.stats)
    tips = advice(fitted, timing)
    body = [
        tag("h1", repr(fitted.model)),
        _tiles(summary.facts(fitted)),
        tag("h2", "Advice"),
        tag("ul", *(tag("li", tip) for tip in tips)) if tips else tag("p", "Nothing in these figures stands out."),
        tag("h2", "Learning curves"),
        Markup(plots.svg(plots.learning_curves(fitted))),
        *([note(f"Validation rows: {split}.")] if (split := fitted.config.get("validation")) else []),
        tag("h2", f"Evaluation on {source}" if evaluation else "Evaluation"),
        *(_evaluation(fitted, evaluation) if evaluation else [note("Fit with validation=, or pass data= to report.")]),
        *sections,
        tag("h2", "Time"),
        *(_time(timing) if timing else [note("This fit kept no timings. Set collect_training_stats=True.")]),
        tag("h2", "Details"),
        *summary.details(fitted),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", Markup(_HEAD)), tag("body", *body), lang="en")


def _evaluation(fitted: TrainedModel, evaluation: Mapping[str, Any]) -> Iterator[Markup]:
    yield _tiles({name: value for name, value in evaluation.items() if isinstance(value, int | float)})
    for head, labels in fitted.encoder.heads.items():
        prefix = "" if fitted.encoder.label_names is None else f"{head}_"
        if (matrix := evaluation.get(f"{prefix}confusion_matrix")) is not None:
            yield from _confusion(head, np.array(matrix), list(getattr(labels, "values", range(len(matrix)))))
        if (curve := evaluation.get(f"{prefix}calibration")) is not None:
            yield note(f"Calibration of {head}, in tenths of the rows. True probabilities lie on the diagonal.")
            yield Markup(plots.svg(plots.calibration(curve)))
        if (histogram := evaluation.get(f"{prefix}residuals")) is not None:
            yield note(f"Residuals of {head}. The outermost bars hold all that lies beyond them.")
            yield Markup(plots.svg(plots.residuals(histogram)))


def _confusion(head: str, matrix: np.ndarray, classes: list[object]) -> Iterator[Markup]:
    errors = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * np.diag(matrix)
    kept = np.sort(np.argsort(-errors, kind="stable")[:_MOST_CLASSES])
    some = f" These are the {len(kept)} of {len(matrix):,} with the most errors." if len(kept) < len(matrix) else ""
    yield note(f"Confusion matrix of {head}: a row for each true class, and a column for each predicted one.{some}")
    rows = [tag("tr", tag("th"), *(tag("th", str(classes[predicted])) for predicted in kept))]
    for actual in kept:
        shades = matrix[actual] / (matrix[actual].sum() or 1)
        cells = (
            tag("td", count.item(), style=f"background:rgba(42,120,181,{0.6 * shade**0.5:.2f})")
            for count, shade in zip(matrix[actual, kept], shades[kept], strict=True)
        )
        rows.append(tag("tr", tag("th", str(classes[actual])), *cells))
    yield tag("div", tag("table", *rows, class_="matrix"), class_="wide")


def _time(timing: Timing) -> Iterator[Markup]:
    bars, tiles = [], []
    for name, colour in plots.COLOURS.items():
        share, caption = timing.share(name), f"{name}, {timing.seconds[name]:,.1f} s"
        bars.append(tag("div", style=f"background:{colour};flex:{share:.4f}"))
        tiles.append(tag("div", tag("b", f"{share:.0%}"), caption, style=f"border-left:6px solid {colour}"))
    yield tag("div", *bars, class_="bar")
    yield tag("div", *tiles, class_="tiles")
    yield Markup(plots.svg(plots.timeline(timing)))
    yield note(
        "In a gap, a worker waits for another or for the driver. Lanes follow each machine's own clock, and long fits "
        "show neighbouring rounds as one. The exchange includes Spark's scheduling and the time in callbacks."
    )


def _tiles(figures: Mapping[str, object]) -> Markup:
    return tag("div", *(tag("div", tag("b", value), name) for name, value in figures.items()), class_="tiles")
