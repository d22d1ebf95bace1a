"""The report's account of where a model does worse, and of how the given rows differ from those of training."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from sparktrain.report import plots
from sparktrain.report.markup import Markup, note, table, tag

_MOST_SHOWN = 20
_MODERATE, _LARGE = 0.1, 0.25


def segments(metrics: pd.DataFrame) -> Iterator[Markup]:
    """A report is passed around, so it names no value that only one row has."""
    by, shown = metrics.columns[0], metrics[metrics["examples"] > 1].nlargest(_MOST_SHOWN, "examples").sort_index()
    names, figures = (
        ["null" if value is None else str(value) for value in shown[by]],
        shown.drop(columns=by).select_dtypes("number"),
    )
    main = next(
        (name for name in ("auc", "ndcg", "accuracy", "mae") if name in figures and figures[name].notna().any()), None
    )
    yield tag("h2", "Segments")
    yield note(f"The metrics by {by}, for the {len(shown):,} largest of its {len(metrics):,} segments.")
    plotted = {name: figures[name].tolist() for name in ("examples", "loss", main) if name and name in figures}
    yield Markup(plots.svg(plots.segments(names, plotted)))
    rows = ((name, *row) for name, row in zip(names, figures.itertuples(index=False), strict=True))
    yield tag("div", table([by, *figures], rows), class_="wide")


def drift(columns: pd.DataFrame) -> Iterator[Markup]:
    shown = pd.concat([columns[-1:], columns[:-1].nlargest(_MOST_SHOWN, "psi")])
    yield tag("h2", "Drift")
    yield note(
        "How far the prediction and the columns of the given rows are from those of training. By custom, an index "
        f"above {_MODERATE} is a moderate shift, and one above {_LARGE} a large one."
    )
    yield Markup(plots.svg(plots.drift(dict(zip(shown["column"], shown["psi"], strict=True)), [_MODERATE, _LARGE])))
    shares = {name: shown[name].map("{:.1%}".format, na_action="ignore").fillna("") for name in ("nulls", "unseen")}
    yield tag("div", table(list(shown), shown.assign(**shares).itertuples(index=False)), class_="wide")
