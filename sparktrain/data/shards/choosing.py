"""Chooses the hold-out from ingest's tallies: which key keeps rows together, and which of its ranges are held."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from sparktrain.data.encoding.encoder import Summary
from sparktrain.data.shards.hold_out import FEATURES, LABEL_BITS, ROWS, Findings, HoldOut, Key
from sparktrain.data.shards.splitting import groups_of
from sparktrain.data.shards.tallies import Tally
from sparktrain.randomness import scramble

_LEAST_AGREEMENT, _STANDARD_ERRORS, _LEAST_SHARE_IN_GROUPS = 0.5, 4, 0.25
_LEAST_AGREEMENT_IN_A_PANEL, _MOST_MOMENTS_OF_A_PANEL = 0.2, 120
_MOST_SHARE_IN_CONFLICT, _MOST_ROWS_OF_A_DISTINCT_ROW = 0.75, 2
# By the kind of key: the share of the table above which one key's rows all train, and the most that such keys may hold.
_LIMITS = {"features": (0.01, 0.75), "rows": (0.01, 0.2), "groups": (0.02, 0.2), "time": (0.15, 0.2)}
_FEW_ROWS = 4
_ENOUGH_ROWS, _ENOUGH_ROWS_OF_OTHER_CLASSES = 100_000, 5000
# The rows of a group or of a stretch of time tell less than as many separate ones.
_LEAST_FRACTIONS = {"features": 0.001, "rows": 0.001, "groups": 0.02, "time": 0.02}
_STRETCHES, _FEWEST_HELD_STRETCHES, _GOLDEN_RATIO = 50, 5, (5**0.5 - 1) / 2


def settle(
    presumed: HoldOut | None, found: Findings, scan: Callable[[HoldOut | None], Findings]
) -> tuple[HoldOut | None, Summary]:
    """The hold-out, if the rows allow one, and the summary of the rows that it leaves for training.

    ``found`` is of a pass under the presumed hold-out, and ``scan`` makes another pass over the ingested rows.
    """
    if presumed is None:
        return None, _summary(found)
    for key in [presumed.key] if presumed.by else _suitable_keys(found, presumed.is_asked_for):
        tried = presumed if key in found.bins else presumed.presuming(key)
        seen = found if key in found.bins else scan(tried)
        is_right = tried.key == key and _is_fair(tried, seen)
        capped = replace(presumed, key=key, fraction=_needed_fraction(presumed, key, seen.classes[key]))
        # A smaller range lies within the presumed one. The summary then lacks some training rows, which spares a pass.
        if chosen := capped.presuming(key) if is_right else _with_ranges(capped, seen):
            chosen = replace(chosen, is_settled=True)
            return chosen, _summary(seen if is_right else scan(chosen))
    nothing = replace(presumed, edges=np.zeros(0, np.uint64), is_settled=True, scores_training_rows=True)
    return nothing if presumed.is_asked_for and not presumed.by else None, _summary(scan(None))


def _needed_fraction(presumed: HoldOut, key: Key, classes: Tally) -> float:
    """Cut a recipe's own fraction down to the rows that a loss needs, with enough outside the commonest class."""
    if presumed.is_asked_for:
        return presumed.fraction
    rows, others = classes.rows.sum(), classes.rows.sum() - classes.rows.max()
    needed = max(_ENOUGH_ROWS / rows, _ENOUGH_ROWS_OF_OTHER_CLASSES / others if others else 0)
    return min(max(float(f"{needed:.2g}"), _LEAST_FRACTIONS[key.kind]), presumed.fraction)


def _summary(found: Findings) -> Summary:
    assert found.summary is not None
    return found.summary


def in_words(hold_out: HoldOut) -> str:
    """How the rows were split, for the log and the report."""
    if hold_out.scores_training_rows:
        return "the training rows themselves, as too few rows differ to hold any out"
    key, share = hold_out.key, f"about {100 * hold_out.fraction:.3g}% of the rows"
    column = repr(key.column) if key.element is None else f"element {key.element} of {key.column!r}"
    if key.kind == "groups":
        return f"{share}, in whole groups of {column}{'' if hold_out.by else ', whose rows tend to share their label'}"
    if key.kind != "time":
        return f"{share}, at random, with all copies of a row on one side"
    if not hold_out.by:
        return f"{share}, in unbroken stretches of {column}"
    kept = "" if hold_out.kept_classes is None else ", except for the classes that occur no earlier"
    return f"{share}, the latest by {column}{kept}"


def _suitable_keys(found: Findings, is_asked_for: bool) -> Iterator[Key]:
    """The keys that may be used, with the best first."""
    groups = {key: _agreement(sample) for key, sample in found.samples.items() if key.kind == "groups"}
    # Of groups that agree equally, the largest contain the others.
    ranked = sorted(groups, key=lambda key: (-round(groups[key], 1), -np.median(found.samples[key].rows)))
    # An event's own time comes later than those of its past, such as a birth or a first order.
    times = sorted((key for key in found.bins if key.kind == "time"), key=lambda key: -_median(found.bins[key]))
    # In a panel, a group's neighbouring moments agree far more than the two random ones that are sampled.
    is_panel = any(len(found.bins[key]) <= _MOST_MOMENTS_OF_A_PANEL for key in times[:1])
    least = _LEAST_AGREEMENT_IN_A_PANEL if is_panel else _LEAST_AGREEMENT
    yield from [key for key in ranked if groups[key] >= least][:1]
    yield from times
    # Where equal features have other labels, rows repeat by nature, and a model must see each set of features.
    features = found.samples[FEATURES]
    are_copies = np.average(features.low != features.high, weights=features.rows) <= _MOST_SHARE_IN_CONFLICT
    if not are_copies and found.samples[ROWS].rows.mean() <= _MOST_ROWS_OF_A_DISTINCT_ROW:
        yield ROWS
    if are_copies or is_asked_for:
        yield FEATURES


def _agreement(sample: Tally) -> float:
    """Cohen's kappa of the labels of two different rows with the same key, or 0 if it rests on too few rows."""
    has_pair, labels = sample.low != sample.high, sample.low & LABEL_BITS
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    by_chance = (1 - counts[codes] / len(sample))[has_pair].sum()
    differing = (labels != sample.high & LABEL_BITS).sum()
    is_light = sample.rows <= _LIMITS["groups"][0] * sample.rows.sum()
    is_common = np.average(has_pair & is_light, weights=sample.rows) >= _LEAST_SHARE_IN_GROUPS
    is_significant = by_chance - differing > _STANDARD_ERRORS * np.sqrt(by_chance)
    return float(1 - differing / by_chance) if is_common and is_significant else 0.0


def _median(bins: Tally) -> int:
    return int(bins.keys[np.searchsorted(np.cumsum(bins.rows), bins.rows.sum() / 2)])


def _is_heavy(hold_out: HoldOut, bins: Tally) -> np.ndarray:
    """Which bins have too many rows to be held out."""
    if hold_out.by:
        return bins.rows > max(hold_out.fraction * bins.rows.sum(), np.median(bins.rows))
    return bins.rows > max(_LIMITS[hold_out.key.kind][0] * bins.rows.sum(), _FEW_ROWS)


def _is_fair(presumed: HoldOut, found: Findings) -> bool:
    """Whether the presumed range will do: the keys are very many, none is heavy, and each class has a row below it."""
    if presumed.edges is None:
        return False
    bins, classes = found.bins[presumed.key], found.classes[presumed.key]
    return bins.shift > 0 and not _is_heavy(presumed, bins).any() and classes.low.max() < presumed.edges[0]


def _with_ranges(hold_out: HoldOut, found: Findings) -> HoldOut | None:
    """Choose the bins to hold out, or give ``None`` if no fair share of them can be."""
    bins, classes, kind = found.bins[hold_out.key], found.classes[hold_out.key], hold_out.key.kind
    is_heavy, is_spared = _is_heavy(hold_out, bins), np.zeros(len(bins), bool)
    is_spared[bins.bins_of(classes.low)] = True  # So every class reaches training.
    if not hold_out.by and np.average(is_heavy, weights=bins.rows) > _LIMITS[kind][1]:
        return None
    if kind != "time":
        is_held = _of_each_class(hold_out, bins, is_heavy, is_spared)
    elif not hold_out.by:
        is_held = _stretches(hold_out, bins) & ~is_heavy & ~is_spared
    else:
        is_held = _last(bins.rows, hold_out.fraction * bins.rows.sum())
        is_held[-1], is_held[0] = True, False
        is_late = is_held[bins.bins_of(classes.low)]
        if classes.rows[is_late].sum() == bins.rows[is_held].sum():
            return None
        if is_late.any():
            hold_out = replace(hold_out, kept_classes=classes.keys[is_late])
    edges = bins.keys[np.diff(is_held, prepend=False)]
    return replace(hold_out, edges=edges) if len(edges) else None


def _last(rows: np.ndarray, quota: float) -> np.ndarray:
    """Mark the last bins, as many as come nearest to ``quota`` rows."""
    return np.cumsum(rows[::-1])[::-1] - rows / 2 <= quota


def _of_each_class(hold_out: HoldOut, bins: Tally, is_heavy: np.ndarray, is_spared: np.ndarray) -> np.ndarray:
    """Mark the fraction of each class. A bin of several classes counts under one of them."""
    is_held, is_free = np.zeros(len(bins), bool), ~is_heavy & ~is_spared
    for digest, members in groups_of(bins.low):
        # A class rounds its share up or down by chance, so that many small classes still add up to the fraction.
        rounding = scramble(np.array([digest], np.uint64), hold_out.salt)[0] / 2.0**64 - 0.5
        quota, free = hold_out.fraction * bins.rows[members[~is_heavy[members]]].sum(), members[is_free[members]]
        is_held[free] = _last(bins.rows[free], quota + rounding)
    if hold_out.is_asked_for and not is_held.any():
        is_held[np.flatnonzero(is_free)[-1:]] = True
    return is_held


def _stretches(hold_out: HoldOut, bins: Tally) -> np.ndarray:
    """Cut the time into stretches of equal rows, and mark some that lie far apart.

    The latest stretch trains, as it is most like the future. Steps of the golden ratio keep in step with no season.
    """
    places = (np.cumsum(bins.rows) - bins.rows / 2) / bins.rows.sum()
    count = _STRETCHES if hold_out.is_asked_for else max(round(_FEWEST_HELD_STRETCHES / hold_out.fraction), _STRETCHES)
    _, stretches = np.unique((places * count).astype(int), return_inverse=True)
    rows = np.bincount(stretches, bins.rows)
    order = np.argsort((np.arange(len(rows) - 1) * _GOLDEN_RATIO + hold_out.salt / 2**62) % 1)
    return np.isin(stretches, order[_last(rows[order], hold_out.fraction * rows.sum())])
