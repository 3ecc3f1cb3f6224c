"""A bundle's models on one backend, and the policies that they can run."""

from typing import Any

from edgetta.backends.protocol import Backend
from edgetta.backends.registry import choose_backend, open_backend
from edgetta.backends.tensorrt.runner import build_command
from edgetta.bundle.flags import calibrate_command
from edgetta.bundle.manifest import DEFAULT_POLICY, Fitted, Manifest, Model, Precision
from edgetta.bundle.read import StoredBundle
from edgetta.errors import EdgettaError
from edgetta.imaging.views import CropMode, size_name
from edgetta.policy.checks import Checks
from edgetta.policy.correction import Correction
from edgetta.policy.drift.monitor import DriftMonitor
from edgetta.policy.drift.reference import DriftReference
from edgetta.policy.presets import FIRST, FIXED_VIEWS, SECOND_ALONE, plain_mean
from edgetta.policy.schema import MAIN, SECOND, Policy, Stage
from edgetta.text import get_logger, some

log = get_logger(__name__)


class LoadedModels:
    """Opens the main model at once, and any other when it is first needed."""

    def __init__(
        self,
        bundle: StoredBundle,
        backend: str = "auto",
        precision: Precision | None = None,
        threads: int | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
            raise EdgettaError(f"threads must be a whole number from 1 to 1024, not {threads!r}.")
        self.bundle = bundle
        self.models = {name: (bundle, model) for name, model in bundle.manifest.models.items()}
        self._asked_for, self._precision, self.threads = backend, precision, threads
        self._name, reason = choose_backend(bundle, backend)
        self.main = open_backend(self._name, bundle, bundle.manifest.main, precision, threads)
        self._backends = {MAIN: self.main}
        self._warned: set[str] = set()
        self.map_sessions: dict[str, Any] = {}  # by model, once `explain` has opened them
        self._corrections = {
            name: Correction(**bundle.arrays(model.correction))
            for name, model in bundle.manifest.models.items()
            if model.correction
        }
        if backend == "auto":
            log.info("Backend: %s, in %s (%s).", self._name, self.main.precision, reason)

    def reopened(self, bundle: StoredBundle) -> "LoadedModels":
        """Another version of the bundle, with the same settings."""
        return LoadedModels(bundle, self._asked_for, self._precision, self.threads)

    def borrow(self, name: str, other: StoredBundle, model: Model) -> None:
        """Run another bundle's model under this name."""
        self.models[name] = other, model
        if not model.correction:
            self._corrections.pop(name, None)

    def correction(self, name: str) -> Correction | None:
        return self._corrections.get(name)

    def backend(self, name: str) -> Backend:
        """A second model runs in the precision that was asked for, if it has it."""
        if name not in self._backends:
            bundle, model = self.models[name]
            precision = self._precision if self._precision in model.graphs else None
            self._backends[name] = open_backend(self._name, bundle, model, precision, self.threads)
        return self._backends[name]

    def has_features(self, name: str) -> bool:
        return bool(self.models[name][1].features)

    def fit_for(self, chosen: CropMode | None, are_boxes: bool) -> CropMode | None:
        """How images are fitted to the input; None is each model's own way.

        Boxes are kept whole, where a centre crop would cut two thirds off one of 1:3.
        """
        modes = [model.preprocessing.crop_mode for _, model in self.models.values()]
        if chosen or not are_boxes or "center" not in modes:
            return chosen
        return "squash" if modes[0] == "center" else modes[0]

    def checks(self, fitted: Fitted | None) -> Checks | None:
        return (
            Checks.from_stored(self.bundle.arrays(fitted.checks))
            if fitted and fitted.checks
            else None
        )

    def drift_monitor(self, fitted: Fitted | None) -> DriftMonitor | None:
        if fitted and fitted.drift:
            reference = DriftReference.from_stored(self.bundle.arrays(fitted.drift))
            return DriftMonitor(reference, self.bundle.manifest.first_added)
        return None

    def policy(self, name: str | None) -> tuple[Policy, Fitted | None]:
        """As `find_policy`, for one that this backend can run."""
        manifest = self.bundle.manifest
        if (
            name is None
            and manifest.policies
            and DEFAULT_POLICY not in manifest.policies | manifest.outdated_policies
        ):
            raise EdgettaError(
                f"{self.bundle.path} has the policies {some(list(manifest.policies))}, but no "
                "default.",
                "Name one, or choose it with `edgetta policy --default NAME`. 'single' is one pass "
                "that accepts anything.",
            )
        name = DEFAULT_POLICY if name is None else name
        policy, fitted = find_policy(self.bundle, name)
        for stage in policy.stages:
            if stage.size and stage.size not in self.backend(stage.model).other_sizes:
                raise EdgettaError(
                    f"Policy {name!r} runs views at {size_name(stage.size)} px, and the "
                    "TensorRT plan was built without that size.",
                    f"Run: {build_command(self.bundle, self.main.precision)}",
                )
        if fitted and fitted.precision != self.main.precision:
            self._check_other_precision(name, fitted)
        if fitted and not (policy.usable or fitted.checks):
            log.warning(
                "Policy %r does not know what a usable frame looks like, so it accepts blank ones. "
                "Run: %s",
                name,
                calibrate_command(self.bundle, name),
            )
        return policy, fitted

    def _check_other_precision(self, name: str, fitted: Fitted) -> None:
        """FP16 and FP32 differ by rounding. INT8 moves what a target and checks were fitted to."""
        found = (
            f"Policy {name!r} was fitted in {fitted.precision} but runs in {self.main.precision}"
        )
        refit = f"Run: {calibrate_command(self.bundle, name)}"
        judges = fitted.policy.target_accuracy or fitted.policy.max_miss or fitted.checks
        in_int8 = "int8" in (fitted.precision, self.main.precision)
        if judges and in_int8 and not self._precision:
            raise EdgettaError(
                f"{found}, where its promises or checks were not tested.",
                f"Name a precision to run in, or calibrate on this backend. {refit}",
            )
        if name not in self._warned:
            self._warned.add(name)
            log.warning("%s, so its confidence may be off. %s", found, refit)

    def close(self) -> None:
        self.map_sessions.clear()
        for backend in self._backends.values():
            backend.close()


def find_policy(bundle: StoredBundle, name: str) -> tuple[Policy, Fitted | None]:
    """A fitted policy or a fixed preset. The default is one pass until it is calibrated."""
    manifest = bundle.manifest
    fitted = manifest.policies.get(name)
    if fitted is None and name in manifest.outdated_policies:
        raise EdgettaError(
            f"The model in {bundle.path} was replaced after policy {name!r} was fitted, so its "
            "confidence and checks no longer hold.",
            "Calibrate again, or name another policy; 'single' is one pass that accepts anything. "
            f"Run: {calibrate_command(bundle, name)}",
        )
    if fitted is None and name == SECOND_ALONE and SECOND in manifest.models:
        return _second_alone(manifest), None
    if fitted is None:
        views = FIXED_VIEWS.get("single" if name == DEFAULT_POLICY else name)
        if views is None:
            known = ", ".join(dict.fromkeys([DEFAULT_POLICY, *manifest.policies, *FIXED_VIEWS]))
            raise EdgettaError(
                f"There is no policy {name!r}.",
                f"Use one of {known}, or fit one with `edgetta calibrate --name`.",
            )
        return plain_mean(views), None
    if fitted.model_sha256 != manifest.main.graphs["fp32"].sha256:
        raise EdgettaError(
            f"The model has changed since policy {name!r} was fitted.",
            f"Run: {calibrate_command(bundle, name)}",
        )
    return fitted.policy, fitted


def _second_alone(manifest: Manifest) -> Policy:
    """One plain pass of the second model, at the price that the policies give it."""
    stages = (stage for fitted in manifest.policies.values() for stage in fitted.policy.stages)
    priced = next(stage for stage in stages if stage.model == SECOND)
    cost = priced.pass_cost / manifest.models[SECOND].preprocessing.passes(priced.size)
    return Policy((Stage((FIRST,), model=SECOND, pass_cost=cost),))
