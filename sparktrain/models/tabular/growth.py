"""How a network for tables takes in a warm start's flags and numbers, while its predictions stay as they were."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sparktrain.data.shards.survey import Survey
from sparktrain.models.change import Change, rows_from
from sparktrain.models.signature import Signature
from sparktrain.models.tabular.architecture import (
    Architecture,
    are_heeded,
    embedded_numbers,
    knots_and_masses,
    most_knots,
    prior_and_loss,
    ramps_for,
    vectors_of_columns,
)
from sparktrain.models.tabular.embeddings import NUMBERS
from sparktrain.models.tabular.knots import Basis
from sparktrain.models.tabular.monotone import RAMPS, Ramps

_LEAST_SHARE_OUTSIDE = 0.005  # Of the new rows, for which a number gets further knots.
_FEW_KNOTS = 16  # A number with no more gets one for any new value.
# A column that had no values gave a vector of zeros, so its gain is free. Its first vectors are zero too, and the gain
# lets them grow as fast as the random ones of a new fit.
_GAIN_OF_A_LATE_COLUMN = 5


def grown(architecture: Architecture, signature: Signature, change: Change, survey: Survey) -> Architecture:
    """Count the flags on, and add knots where the new rows have values that the earlier ones lacked."""
    counts = rows_from(architecture.counts, change.flag_origins) + survey.counts
    most, sample, heeded = most_knots(change.now.spans), survey.sample.features, are_heeded(change.now.spans)
    own, wanted = _moved_knots(architecture, change), knots_and_masses(sample, most)[0]
    rows = []
    for knots, masses, new, values, is_heeded in zip(own, architecture.masses, wanted, sample.T, heeded, strict=True):
        kept, is_inside = np.unique(knots), (new >= knots[0] - 1e-4) & (new <= knots[-1] + 1e-4)
        is_new = ~np.isclose(new[:, None], kept, atol=1e-4).any(axis=1)
        is_due = np.mean((values < knots[0]) | (values > knots[-1])) > _LEAST_SHARE_OUTSIDE
        added = new[is_heeded & (is_new if len(kept) <= _FEW_KNOTS else ~is_inside & is_due)]
        kept = np.union1d(kept, added)
        kept = kept[np.linspace(0, len(kept) - 1, min(len(kept), 2 * most)).round().astype(int)]
        shares = _shares(kept, knots, masses)
        rows.append((kept, (shares + _shares(kept, values, None)) / 2 if len(added) else shares))
    knots, masses = np.zeros((2, len(rows), max([2, *(len(kept) for kept, _ in rows)])), np.float32)
    for number, (kept, shares) in enumerate(rows):
        knots[number], masses[number, : len(kept)] = np.pad(kept, (0, knots.shape[1] - len(kept)), "edge"), shares
    prior_loss = max(architecture.prior_loss, prior_and_loss(signature, survey.sample)[1])
    ramps = _grown_ramps(architecture.ramps, change, survey)
    return replace(architecture, prior_loss=prior_loss, counts=counts, knots=knots, masses=masses, ramps=ramps)


def _grown_ramps(ramps: Ramps | None, change: Change, survey: Survey) -> Ramps | None:
    """Move the ramps to today's scale, and append those of the new rows that reach beyond them."""
    if ramps is None or (new := ramps_for(survey.sample.features, change.now.spans)) is None:
        return None
    scales, shifts = change.scales[ramps.numbers], change.shifts[ramps.numbers]
    starts, widths = (values.astype(np.float32) for values in ((ramps.starts - shifts) / scales, ramps.widths / scales))
    lowest, highest = np.repeat([[np.inf], [-np.inf]], len(change.scales), axis=1)
    np.minimum.at(lowest, ramps.numbers, starts)
    np.maximum.at(highest, ramps.numbers, starts + widths)
    middles = new.starts + new.widths / 2
    is_beyond = (middles < lowest[new.numbers]) | (middles > highest[new.numbers])
    return Ramps.joined([replace(ramps, starts=starts, widths=widths), new[is_beyond]])


def _shares(knots: np.ndarray, values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The share of the values that is nearest to each knot."""
    nearest = np.rint(np.interp(values, knots, np.arange(len(knots)))).astype(int)
    totals = np.bincount(nearest, weights, len(knots))
    return totals / totals.sum()


def _moved_knots(architecture: Architecture, change: Change) -> np.ndarray:
    """The earlier knots on today's scale. That of a number which was constant goes to the mean."""
    embedded = embedded_numbers(change.now.spans)
    scales, shifts = change.scales[embedded, None], change.shifts[embedded, None]
    return ((architecture.knots - shifts) / np.where(scales > 0, scales, np.inf)).astype(np.float32)


def carry(named: dict[str, np.ndarray], before: Architecture, now: Architecture, change: Change) -> None:
    """Change the parameters so that each number's embedding is the same function on the new knots."""
    earlier, basis = Basis(before).vectors(named[NUMBERS]), Basis(now)
    numbers, size = np.zeros((*now.knots.shape, earlier.shape[2]), np.float32), now.embedding_size
    gains, biases, _ = named["members_0"] = named["members_0"].copy()
    origins = np.zeros((len(numbers), numbers.shape[2]))  # What each embedding must be at its first knot.
    for number, knots in enumerate(_moved_knots(before, change)):
        wanted = np.stack([np.interp(now.knots[number], knots, values) for values in earlier[number].T], axis=1)
        numbers[number, 0] = named[NUMBERS][number, 0] * (knots[0] < knots[-1])  # The line, and then the steps.
        numbers[number, 1:] = np.diff(wanted - basis.line[number] * numbers[number, 0], axis=0) / now.step_height
        origins[number] = wanted[0]
    own = slice(len(numbers) * size)  # An embedding is centred, so the biases take its mean.
    means = np.split(origins - basis.vectors(numbers)[:, 0], now.networks, axis=1)
    of_members = np.repeat([part.ravel() for part in means], now.ensemble_size // now.networks, axis=0)
    biases[:, own] += gains[:, own] * of_members
    named[NUMBERS] = numbers
    if now.ramps is not None:
        named[RAMPS] = np.pad(named[RAMPS], ((0, 0), (0, len(now.ramps) - named[RAMPS].shape[1]), (0, 0)))
    plain = np.setdiff1d(np.arange(len(change.scales)), embedded_numbers(change.now.spans))
    own = slice((vectors_of_columns(change.now.spans)[1] + bool(now.interacting)) * size, None)
    biases[:, own] += gains[:, own] * change.shifts[plain]
    gains[:, own] *= np.where(change.scales[plain] > 0, change.scales[plain], 0)
    firsts = np.cumsum([0, *(span.flags for span in change.before.spans)])
    spans = zip(change.before.spans, change.now.spans, firsts, vectors_of_columns(change.now.spans)[0], strict=False)
    for old, new, flag, vector in spans:
        if old.width == old.flags == 1 and (new.width > 1 or new.ids) and not before.counts[flag]:
            gains[:, vector * size : (vector + 1) * size] *= _GAIN_OF_A_LATE_COLUMN
