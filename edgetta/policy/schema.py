"""A policy as data: a tree of stages, each with its views, fusion, gate and temperatures."""

from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from edgetta.imaging.views import CropMode, Size, View
from edgetta.policy.looks import Look, Network, looks_of

MAIN = "main"
"""The name of a bundle's own model; `SECOND` is that of one that it has taken in."""
SECOND = "second"

MAX_STAGE_VIEWS = 32

Feature = Literal["entropy", "margin", "disagreement", "cost_margin"]

_Positive = Annotated[float, Meta(gt=0)]


class Term(Struct, frozen=True, forbid_unknown_fields=True):
    """One standardised feature of the stress score (SA-TTS eq. 5)."""

    feature: Feature
    weight: float = 1.0
    mean: float = 0.0
    std: _Positive = 1.0
    temperature: _Positive | None = None  # for "cost_margin", which needs true probabilities


class Route(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Go on to `stage` when stress is over `above`, or always when that is None."""

    stage: int
    above: float | None = None


class Stage(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, dict=True):
    """One batch of views of one size, and what follows it.

    `weights` has an entry for each view on the path from the first stage to this one; it is
    Adaptive-TTA's eq. 11 multiplied out. `pool` says whether probabilities or their logs are mixed.
    `probe` lists the views on that path whose plain mean gives stress; if empty, the mix does.
    The last route whose threshold is passed is taken.
    """

    views: Annotated[tuple[View, ...], Meta(min_length=1, max_length=MAX_STAGE_VIEWS)]
    weights: tuple[Annotated[float, Meta(ge=0)], ...] = (1.0,)
    pool: Literal["mean", "log"] = "mean"
    model: str = MAIN
    pass_cost: _Positive = 1.0  # of one view, in full-size passes of the main model
    stress: tuple[Term, ...] = (Term("margin"),)
    probe: tuple[int, ...] = ()
    routes: tuple[Route, ...] = ()
    epsilon: float = 0.0  # SA-TTS eq. 6: a smaller change at this stage counts as stable
    temperature: _Positive = 1.0  # for frames that stop here by choice
    forced_temperature: _Positive = 1.0  # for frames that a deadline or a budget stops here
    # How much to lower a kept label's confidence when other views prefer another.
    disagreement_softening: float = field(default=0.0, name="doubt")
    model_temperature: _Positive = 1.0  # divides its logits, to put them on the main model's scale

    @property
    def size(self) -> Size | None:
        return self.views[0].size

    @cached_property
    def looks(self) -> tuple[Look, ...]:
        return looks_of(self.model, self.views)

    @property
    def network(self) -> Network:
        return Network(self.model, self.size)


class Streaming(Struct, frozen=True, forbid_unknown_fields=True):
    """How a stream treats time. Changes are as `imaging.change` measures them."""

    memory: Annotated[float, Meta(ge=0, lt=1)] = 0.7  # the share of evidence that outlives a frame
    reuse_below: float = 0.7  # a smaller change lets a sure answer be reused
    cut_above: float = 1.3  # a larger change clears the evidence
    sure_below: float = 0.1  # the stress under which a track may be reused
    overruled_below: float = 0.01  # the stress under which one frame overrules the evidence
    temperature: _Positive | None = None  # for the mean of several frames; by default, 1
    accept_above: float | None = None  # certified on tracks, for the policy's target


class Usable(Struct, frozen=True, forbid_unknown_fields=True):
    """Past these, a first view is blank or saturated. `imaging.quality` measures it."""

    least_contrast: float
    most_clipped: float
    # Of the contrast times the share of pixels that are not clipped. Where good images are mostly
    # white, that tells a small, dark object from the faint traces that overexposure leaves.
    least_detail: float = 0.0
    blank_classes: tuple[int, ...] = ()  # such as "empty": these labels need no contrast or detail


class Policy(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Stages in the order that they can run. Every stage but the first has one route into it."""

    stages: Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=128)]
    keep_label: bool = False
    patience: int = 2  # stable stages in a row that end a frame
    fit: CropMode | None = None  # what it was calibrated with, in place of the model's crop mode
    accept_above: float | None = None  # the confidence from which an answer is accepted
    target_accuracy: Annotated[float, Meta(gt=0, lt=1)] | None = None  # what that was certified for
    accept_cut_short_above: float | None = None  # with a target, for answers that a limit stopped
    costs: tuple[_Positive, ...] = ()  # of missing each class; none if they are all alike
    gate_costs: tuple[_Positive, ...] = ()  # what stress is measured with, if not those
    max_miss: dict[int, float] = {}  # by class: the miss rate that its cost was certified for
    priors: tuple[_Positive, ...] = ()  # each class's share in use, over that in calibration
    stream: Streaming | None = None  # if it was fitted on tracks
    usable: Usable | None = None  # none for a fixed preset, and in formats 1 and 2

    @property
    def stress_costs(self) -> tuple[float, ...]:
        return self.gate_costs or self.costs

    @property
    def watched(self) -> list[int]:
        """The classes that must not be missed."""
        cheapest = min(self.costs, default=0)
        return list(self.max_miss) or [at for at, cost in enumerate(self.costs) if cost > cheapest]

    @property
    def most_views(self) -> int:
        return max(len(stage.weights) for stage in self.stages)

    @property
    def looks(self) -> tuple[Look, ...]:
        return tuple(look for stage in self.stages for look in stage.looks)

    @property
    def models(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(stage.model for stage in self.stages))

    def path_to(self, index: int) -> list[int]:
        """The stages that a frame has run when it ends this one, in order."""
        for earlier, stage in enumerate(self.stages[:index]):
            if any(route.stage == index for route in stage.routes):
                return [*self.path_to(earlier), index]
        return [index]

    def __post_init__(self) -> None:
        before = {0: 0}
        for index, stage in enumerate(self.stages):
            if index not in before:
                raise ValueError(f"no route leads to stage {index}")
            count = before[index] + len(stage.views)
            if len(stage.weights) != count or not sum(stage.weights[: before[index] + 1]) > 0:
                raise ValueError(f"stage {index} needs {count} weights, not starting with zeros")
            if any(view.size != stage.size for view in stage.views):
                raise ValueError(f"stage {index} has views of several sizes")
            if not all(0 <= view < count for view in stage.probe):
                raise ValueError(f"stage {index} probes a view that has not run")
            for route in stage.routes:
                if route.stage in before or not index < route.stage < len(self.stages):
                    raise ValueError(f"stage {index} has a bad route to stage {route.stage}")
                before[route.stage] = count
