"""Running statistics of a classifier, in constant memory."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from edgetta.bundle.manifest import Fitted
from edgetta.policy.drift.monitor import DriftMonitor
from edgetta.runtime.prediction import Prediction

_RECENT = 1000


@dataclass(frozen=True)
class Stats:
    """What a classifier has done.

    - `frames` counts answers since it was loaded, for whole frames and for boxes alike. Of those,
      `mean_passes` is the mean cost, `late` were late, and `exits` counts them by their `stop`.
    - `calls` counts calls, and `late_calls` the late ones. `boxes` counts the boxes that were
      given, and `skipped` the boxes and frames that got None.
    - `reasons` counts the answers that were not accepted, by their `reason`.
    - `latency_ms` has p50, p95, p99 and max of the last 1,000 calls.
    - `stress_drift` is how far the last 1,000 answers' mean stress is from calibration's, in
      standard deviations; None for a policy that was not calibrated. It moves with the mix of
      classes too.
    - `drift` says how unlike the calibration images the last 100 different objects are. Over 1 is
      more than chance explains, and `drifted` is then true until it falls under 0.6. `drift` is
      None for a policy that has nothing to compare with.
    - `labels` counts the answers by label, and `mean_confidence` is over them all.
    - `version` is the bundle's, which each change to it raises.
    """

    frames: int
    mean_passes: float
    exits: dict[str, int]
    late: int
    latency_ms: dict[str, float]
    stress_drift: float | None
    calls: int = 0
    late_calls: int = 0
    boxes: int = 0
    skipped: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    drift: float | None = None
    drifted: bool = False
    labels: dict[str, int] = field(default_factory=dict)
    mean_confidence: float = 0.0
    version: int = 1


def supported_quantiles(milliseconds: np.ndarray) -> dict[str, float]:
    """Those of `latency_quantiles` that there are enough times for."""
    least = {"p95": 20, "p99": 100}
    quantiles = latency_quantiles(milliseconds).items()
    return {name: value for name, value in quantiles if len(milliseconds) >= least.get(name, 0)}


def latency_quantiles(milliseconds: "np.typing.ArrayLike") -> dict[str, float]:
    values = np.percentile(np.asarray(milliseconds, float), [50, 95, 99, 100])
    return dict(zip(("p50", "p95", "p99", "max"), map(float, values), strict=True))


class Recorder:
    def __init__(self) -> None:
        self._labels: dict[str, int] = defaultdict(int)
        self._exits: dict[str, int] = defaultdict(int)
        self._reasons: Counter[str] = Counter()
        self._passes, self._confidence, self._late = 0.0, 0.0, 0
        self._calls = self._late_calls = self._boxes = self._skipped = 0
        self._stress: deque[float] = deque(maxlen=_RECENT)
        self._elapsed: deque[float] = deque(maxlen=_RECENT)

    def add(
        self,
        answers: Sequence[Prediction | None],
        elapsed_ms: float,
        late: bool,
        boxes: bool,
    ) -> None:
        """Count one call."""
        self._calls += 1
        self._late_calls += late
        self._boxes += boxes * len(answers)
        self._elapsed.append(elapsed_ms)
        for answer in answers:
            if answer is None:
                self._skipped += 1
                continue
            self._exits[answer.stop] += 1
            self._labels[answer.label] += 1
            self._confidence += answer.confidence
            self._passes += answer.passes
            self._late += answer.late
            self._stress.append(answer.stress)
            if answer.reason:
                self._reasons[answer.reason] += 1

    def forget_stress(self) -> None:
        """Each policy has its own scale."""
        self._stress.clear()

    def snapshot(self, fitted: Fitted | None, drift: DriftMonitor | None, version: int) -> Stats:
        frames, stress_drift = sum(self._exits.values()), None
        if self._stress and fitted and fitted.stress_std > 0:
            stress_drift = float(np.mean(self._stress) - fitted.stress_mean) / fitted.stress_std
        return Stats(
            frames=frames,
            mean_passes=self._passes / max(1, frames),
            exits=dict(self._exits),
            late=self._late,
            latency_ms=latency_quantiles(self._elapsed) if self._elapsed else {},
            stress_drift=stress_drift,
            calls=self._calls,
            late_calls=self._late_calls,
            boxes=self._boxes,
            skipped=self._skipped,
            reasons=dict(self._reasons),
            drift=drift.score if drift else None,
            drifted=bool(drift and drift.drifted),
            labels=dict(self._labels),
            mean_confidence=self._confidence / max(1, frames),
            version=version,
        )
