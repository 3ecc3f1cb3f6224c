"""What a calibration found."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from edgetta.policy.schema import Policy
from edgetta.replay.metrics import ClassScore, Scores
from edgetta.replay.table import LEGEND, class_blocks, class_fields, score_cells
from edgetta.results import Block, Grid, Result, side_by_side


@dataclass(frozen=True, repr=False)
class Calibration(Result):
    bundle: Path
    name: str
    policy: Policy
    before: Scores  # one pass, on the same held-out images
    after: Scores
    notes: list[str]
    classes: list[ClassScore]
    budgets: dict[float, Scores]  # what this budget and its neighbours give; empty without those
    budget_unit: str

    def blocks(self) -> list[Block]:
        columns = {"one pass": score_cells(self.before), "this policy": score_cells(self.after)}
        saved = f"Saved policy {self.name!r} in {self.bundle}"
        tables = [*class_blocks(self.classes), *self._budget_blocks()]
        return [side_by_side(columns), *LEGEND, *tables, "", *self.notes, saved]

    def _budget_blocks(self) -> list[Block]:
        shown = ["passes a frame", "top-1 %", "ECE %"] + ["mean cost, in errors"] * bool(
            self.policy.costs
        )
        rows = [
            (f"{limit:.3g}", *map(score_cells(scores).__getitem__, shown))
            for limit, scores in self.budgets.items()
        ]
        return [Grid([f"budget, in {self.budget_unit}", *shown], rows, True)] if rows else []

    def fields(self) -> dict[str, Any]:
        scores = {
            "before": asdict(self.before),
            "after": asdict(self.after),
            "classes": class_fields(self.classes),
            "budgets": [{"budget": limit, **asdict(each)} for limit, each in self.budgets.items()],
        }
        return {"bundle": str(self.bundle), "name": self.name, **scores, "notes": self.notes}
