"""What every fitting method is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from edgetta.calibrate.staged.budget import pass_costs
from edgetta.calibrate.staged.candidates import Candidates, candidates
from edgetta.calibrate.staged.constants import MOST_IMAGES
from edgetta.calibrate.temperature import fit_temperature
from edgetta.imaging.views import Preprocessing, View, share_cut_off
from edgetta.policy.fusion import log_softmax
from edgetta.policy.looks import Look, Network
from edgetta.policy.presets import FIRST
from edgetta.policy.schema import MAIN, SECOND
from edgetta.replay.bank import Bank, chunks

_NOTABLE_CUT = 0.05


@dataclass(frozen=True)
class Problem:
    """Labelled images whose logits can be fetched. A fit uses only the rows that it is handed."""

    logits: Callable[[Sequence[Look], np.ndarray], np.ndarray]  # gives (rows, looks, classes)
    labels: np.ndarray
    classes: int
    passes: Mapping[Network, float]  # what one look costs. Budgets and policies take it from here
    candidates: Candidates
    costs: tuple[float, ...] = ()  # of missing each class
    samples: np.ndarray | None = None  # as from `LabelledSet.samples`; by default, all differ
    needs_full_size_first_view: bool = False  # if the budget allows; checks read it
    model_temperatures: Mapping[str, float] = field(default_factory=dict)

    @staticmethod
    def of(
        bank: Bank,
        costs: tuple[float, ...] = (),
        has_checks: bool = False,
        has_second: bool = False,
    ) -> "Problem":
        names, data = [MAIN, SECOND] if has_second else [MAIN], bank.data
        first, later = list[Look](), list[Look]()
        for name in names:
            model, sizes = bank.engine.models[name][1], bank.engine.backend(name).other_sizes
            # A few images cannot show that nothing costly lies where a crop cuts.
            with_whole = not bank.fit and _loses_an_end(model.preprocessing, *bank.typical_size)
            own = candidates(model.preprocessing, sizes, bool(costs), name, with_whole)
            may_lead = model.features or not has_checks
            first += own.first if may_lead else ()
            later += own.later if may_lead else (*own.first, *own.later)
        passes, looks = pass_costs(bank, names), Candidates(tuple(first), tuple(later))
        return Problem(
            bank.logits, data.labels, bank.classes, passes, looks, costs, data.samples, has_checks
        )

    def scaled_logits(self, looks: Sequence[Look], rows: np.ndarray) -> np.ndarray:
        temperatures = [self.model_temperatures.get(look.model, 1.0) for look in looks]
        return self.logits(looks, rows) / np.array(temperatures, np.float32)[:, None]

    def with_model_temperatures(self, rows: np.ndarray) -> "Problem":
        """The same, with each model's logits put on the main one's scale by these rows."""
        rows = sample(rows, MOST_IMAGES)
        models = {look.model for part in self.candidates for look in part}
        if models == {MAIN} or MAIN not in models:
            return self
        own = {
            name: fit_temperature(self.logits([Look(name, FIRST)], rows)[:, 0], self.labels[rows])
            for name in models
        }
        return replace(
            self, model_temperatures={name: round(own[name] / own[MAIN], 4) for name in own}
        )

    def log_probs(self, looks: Sequence[Look], rows: np.ndarray) -> np.ndarray:
        """(rows, looks, classes) float64; take `rows` from `chunks` where they may be many."""
        return log_softmax(self.scaled_logits(looks, rows))

    def chunks(self, rows: np.ndarray, looks: int = 1) -> list[np.ndarray]:
        return chunks(rows, self.classes * looks // 4 + self.classes)


def _loses_an_end(preprocessing: Preprocessing, width: int, height: int) -> bool:
    """Whether the frame's shape makes even the widest central view leave part of it out."""
    return share_cut_off(View("box"), preprocessing, width, height) > _NOTABLE_CUT


def sample(rows: np.ndarray, most: int) -> np.ndarray:
    """At most `most` of `rows`. Folds that share rows mostly sample the same ones."""
    scrambled = rows.astype(np.int64) * 2654435761 % 2**32
    return np.sort(rows[np.argsort(scrambled)[:most]])
