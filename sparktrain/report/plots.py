"""The figures, drawn with matplotlib. They need no display, and leave pyplot's own state alone."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sparktrain.errors import needing
from sparktrain.inference.trained_model import TrainedModel
from sparktrain.report.timing import DRIVER, Timing

with needing("matplotlib", "A plot"):
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.patches import PathPatch
    from matplotlib.path import Path
    from matplotlib.ticker import MaxNLocator

COLOURS = {
    "Ingest": "#8e6bbf",
    "Compute": "#2a78b5",
    "Exchange": "#f0a03c",
    "Waiting": "#c9ced6",
    "Validation and checkpoints": "#3aa675",
}


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Render a PNG, so that a notebook shows the figure even if pyplot was never imported."""
        self.savefig(data := io.BytesIO(), format="png")
        return data.getvalue()


def learning_curves(fitted: TrainedModel) -> Figure:
    history, rounds = fitted.history, fitted.rounds
    names = list(dict.fromkeys(name for record in history for name in record if name.startswith("val_")))
    scores = [name for name in names if name.endswith(("accuracy", "_r2", "_ndcg")) or name == "val_auc"][:4]
    figure, panels = _figure(1 + bool(scores), 3.1)
    progress = np.cumsum([record["steps"] for record in rounds]) / fitted.config["steps_per_epoch"]
    if len(rounds) > len(history):
        losses = [record["loss"] for record in rounds]
        panels[0].plot(progress, losses, color="#a9cbe6", linewidth=1, label="each round")
    rounds_by_epoch = np.bincount([record["epoch"] for record in rounds] or [0])[1:]
    epochs = progress[np.cumsum(rounds_by_epoch) - 1]
    curves = [(0, "loss", "training"), (0, "val_loss", "validation"), *((1, score, score[4:]) for score in scores)]
    for index, name, label in curves:
        if any(name in record for record in history):
            values = [record.get(name, np.nan) for record in history]
            marker = "o" if len(values) <= 30 else ""
            panels[index].plot(epochs[: len(values)], values, marker=marker, ms=3, label=label)
    for panel, title in zip(panels, ("Loss", "Validation scores"), strict=False):
        panel.set(title=title, xlabel="Epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.grid(alpha=0.25)
        if panel.lines:
            legend = panel.legend(panel.lines, [str(line.get_label()) for line in panel.lines], frameon=False)
            for text in legend.get_texts():
                text.set_parse_math(False)  # An output's name is the user's text.
    return figure


def residuals(histogram: dict[str, list[float]]) -> Figure:
    figure, (panel,) = _figure(1, 2.6)
    panel.stairs(histogram["weights"], histogram["edges"], fill=True, color=COLOURS["Compute"])
    panel.axvline(0, color="black", linewidth=0.8)
    panel.set(xlabel="Prediction minus target", ylabel="Rows")
    return figure


def calibration(curve: dict[str, list[float]]) -> Figure:
    figure, (panel,) = _figure(1, 2.6)
    panel.axline((0, 0), slope=1, color="black", linewidth=0.8)
    panel.plot(curve["predicted"], curve["observed"], marker="o", ms=4, color=COLOURS["Compute"])
    panel.set(xlabel="Mean probability", ylabel="Observed rate")
    return figure


def importance(rises: dict[str, float]) -> Figure:
    figure, (panel,) = _figure(1, 0.8 + 0.2 * len(rises))
    _bars(panel, rises)
    panel.set(xlabel="Rise in the loss")
    return figure


def drift(indices: dict[str, float], limits: Sequence[float]) -> Figure:
    figure, (panel,) = _figure(1, 0.8 + 0.2 * len(indices))
    _bars(panel, indices)
    for limit in limits:
        panel.axvline(limit, color="black", linewidth=0.8, linestyle=":")
    panel.set(xlabel="Population stability index")
    return figure


def segments(names: Sequence[str], metrics: dict[str, Sequence[float]]) -> Figure:
    figure, panels = _figure(len(metrics), 0.9 + 0.2 * len(names))
    for panel, (metric, values) in zip(panels, metrics.items(), strict=True):
        _bars(panel, dict(zip(names, values, strict=True)))
        panel.set_title(_short(metric), parse_math=False)
    return figure


def effects(columns: dict[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Plot each column's contributions: against its values if they are numbers, or else as a mean by category."""
    figure, panels = _figure(len(columns), 2.8)
    for panel, (name, (values, contributions)) in zip(panels, columns.items(), strict=True):
        panel.set_title(_short(name), parse_math=False)
        if values.dtype.kind == "f":
            panel.plot(values, contributions, ".", ms=4, alpha=0.5, color=COLOURS["Compute"])
        else:
            means = {value: contributions[values == value].mean() for value, _ in Counter(values).most_common(10)}
            _bars(panel, dict(sorted(means.items(), key=lambda pair: -pair[1])))
    return figure


def _bars(panel: Axes, lengths: dict[str, float]) -> None:
    positions = -np.arange(len(lengths))
    panel.barh(positions, list(lengths.values()), color=COLOURS["Compute"])
    panel.set_yticks(positions, list(map(_short, lengths)), fontsize=8, parse_math=False)


def _short(text: str) -> str:
    return text if len(text) <= 24 else f"{text[:23]}…"


def timeline(timing: Timing) -> Figure:
    bars = timing.bars()
    workers = int(bars.lane.max()) + 1
    figure, (panel,) = _figure(1, min(1.3 + 0.17 * workers, 9))
    for kind, group in bars.groupby("kind"):
        left, lanes = group.start.to_numpy(float), group.lane.to_numpy(float)
        right, low, high = left + group.seconds.to_numpy(float), lanes - 0.4, lanes + 0.4
        corners = np.stack([[left, low], [right, low], [right, high], [left, high]]).transpose(2, 0, 1)
        panel.add_artist(PathPatch(Path.make_compound_path_from_polys(corners), color=COLOURS[kind], linewidth=0))
    lanes = [DRIVER, *range(0, workers, -(-workers // 40))]
    panel.set_yticks(lanes, ["driver", *(f"worker {worker}" for worker in lanes[1:])], fontsize=8)
    panel.set(xlim=(0, (bars.start + bars.seconds).max()), ylim=(workers - 0.4, DRIVER - 0.6), xlabel="Seconds")
    return figure


def svg(figure: Figure) -> str:
    """Render the figure as an ``<svg>`` element for an HTML page. matplotlib escapes its text."""
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _figure(panels: int, height: float) -> tuple[Figure, list[Axes]]:
    figure = _Figure(figsize=(9.6, height), layout="constrained")
    axes = list(figure.subplots(1, panels, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes
