"""What ``"auto"`` chooses for a network for tables."""

from __future__ import annotations

from sparktrain.models.recipe import (
    FEWEST_ROUNDS_FOR_MUON,
    MOST_EPOCHS,
    MOST_MUON_MOMENTUM,
    Budget,
    Recipe,
    clamp,
    power_of_two,
    two_digits,
)
from sparktrain.models.tabular.architecture import by_rows
from sparktrain.optim.adaptive import AdamW
from sparktrain.optim.base import Optimizer
from sparktrain.optim.muon import Muon
from sparktrain.optim.rows import RowAdaGrad
from sparktrain.optim.schedules import LinearDecay, SquaredCosineDecay, WarmUp

_FEWEST_STEPS_IN_AN_EPOCH, _USUAL_SMALLEST_BATCH = 16, 64
_ROWS_IN_A_FIT, _FEWEST_STEPS = 800_000, 700
_FEWEST_DRIFTING_WORKERS, _LEAST_MUON_MOMENTUM = 6, 0.4
_SLACK_FOR_COUNTS, _ROWS_FOR_ONE_PASS = 0.003, 8_000_000
# Each of these has a small table's value, a large one's, and any other of a huge one.
_STEPS_IN_AN_EPOCH, _LARGEST_BATCH, _FEWEST_EPOCHS = (100, 400), (256, 1024), (4, 2)
_RATE, _ROW_RATE = (0.015, 0.01, 0.003), (0.1, 0.06, 0.03)


class TabularRecipe(Recipe):
    held_out, keeps_best_epoch, update_size = 0.1, True, 10.0
    rows_for_a_worker = 8000
    passes_over_text, fewest_steps_on_text = 3, 300

    @property
    def best_epoch_slack(self) -> float:
        """A loss on counts hardly shows an error of some percent in their total, which later epochs get right."""
        return _SLACK_FOR_COUNTS if self.sizes.signature.head.has_log_link else 0.0

    def batch_size(self) -> int:
        least = clamp(
            power_of_two(self.sizes.rows / _FEWEST_STEPS_IN_AN_EPOCH), self.smallest_batch, _USUAL_SMALLEST_BATCH
        )
        steps, most = (by_rows(self.sizes.rows, *rule) for rule in (_STEPS_IN_AN_EPOCH, _LARGEST_BATCH))
        return self.batch_for(round(steps), least, int(power_of_two(most)))

    def epochs(self, steps_per_epoch: int, batch_size: int) -> int:
        """Only free text shortens the fit, as the network has its own guards against memorizing categories."""
        wanted = max(_ROWS_IN_A_FIT / self.sizes.rows, _FEWEST_STEPS / steps_per_epoch)
        fewest = 1 if self.sizes.rows >= _ROWS_FOR_ONE_PASS else round(by_rows(self.sizes.rows, *_FEWEST_EPOCHS))
        return self.shortened_for_text(clamp(wanted, fewest, MOST_EPOCHS), steps_per_epoch)

    def drifting_workers(self) -> int:
        """Count several workers as at least six, since short rounds help even on two."""
        return max(self.sizes.workers, _FEWEST_DRIFTING_WORKERS) if self.sizes.workers > 1 else 1

    def outer_optimizer(self, budget: Budget) -> Optimizer:
        if budget.rounds < FEWEST_ROUNDS_FOR_MUON:
            return super().outer_optimizer(budget)
        return Muon(momentum=min(max(self.outer_momentum(budget), _LEAST_MUON_MOMENTUM), MOST_MUON_MOMENTUM))

    def optimizer(self, budget: Budget, outer: Optimizer) -> Optimizer:
        """Choose AdamW, at a rate that suits any width, as the layers are scaled. A longer fit takes a lower one.

        The total of predicted counts must be right. So their rate ends gently, and the last rows do not sway it.
        """
        peak = by_rows(self.sizes.rows, *_RATE) * self._gain_of_workers * self.share_of_steps(budget)
        fall = SquaredCosineDecay if self.sizes.signature.head.has_log_link else LinearDecay
        rate = WarmUp(fall(two_digits(peak)), fraction=0.1)
        return AdamW(learning_rate=rate, beta1=0.8, beta2=0.95, epsilon=3e-6, weight_decay=0.01)

    def row_optimizer(self) -> RowAdaGrad:
        """On a large table, many workers take smaller minibatches, whose noise a lower rate evens out."""
        rate = by_rows(self.sizes.rows, *_ROW_RATE) / by_rows(self.sizes.rows, 1, self._gain_of_workers**1.25)
        return RowAdaGrad(learning_rate=two_digits(rate), prior=1e-4)

    @property
    def _gain_of_workers(self) -> float:
        return clamp(self.sizes.workers // 2, 1, 16) ** 0.25
