"""What `calibrate` warns of, and what it advises."""

from collections.abc import Iterator

import numpy as np

from edgetta.calibrate.acceptance import RISK
from edgetta.calibrate.fitter import Fitter
from edgetta.calibrate.presets import STAGED
from edgetta.calibrate.temperature import is_at_limit
from edgetta.data.sets import LabelledSet
from edgetta.errors import EdgettaError
from edgetta.imaging.views import fitted_as, share_cut_off
from edgetta.options.calibrate import CalibrateOptions
from edgetta.policy.presets import FIRST
from edgetta.policy.schema import SECOND, Policy
from edgetta.replay.bank import Bank
from edgetta.replay.metrics import Scores
from edgetta.text import get_logger, some

log = get_logger(__name__)

_FEW_IMAGES = 100


def warn_of_weak_data(images: LabelledSet) -> None:
    if (count := images.samples.max() + 1) < _FEW_IMAGES:
        log.warning("Only %d independent images: a few hundred give a far better policy.", count)
    counts = np.bincount(images.labels, minlength=len(images.classes))
    if absent := [images.classes[index] for index in np.flatnonzero(counts == 0)]:
        log.warning(
            "There are no images of %s, so nothing here holds for those classes, and "
            "--reject-unknown may take them for unknown objects.",
            some(absent),
        )


def check_scale(policy: Policy) -> None:
    if any(is_at_limit(stage.temperature) for stage in policy.stages):
        raise EdgettaError(
            "The model's logits are so large or so small that its confidence cannot be calibrated.",
            "Nothing was saved. Scale its outputs as they were scaled for the loss in training.",
        )


def describe_crop(policy: Policy, bank: Bank) -> Iterator[str]:
    (model, view), (width, height) = policy.looks[0], bank.typical_size
    settings = fitted_as(bank.engine.models[model][1].preprocessing, policy.fit, view.size)
    if (cut := share_cut_off(view, settings, width, height)) >= 0.01:
        yield f"The first view cuts off {cut:.0%} of your typical image, which is {width}x{height}."


def advise(
    policy: Policy, fitter: Fitter, options: CalibrateOptions, after: Scores, is_unsplit: bool
) -> Iterator[str]:
    if options.max_miss:
        yield (
            f"That is certified with {1 - RISK:.1%} confidence, for images like these. Each group "
            "of near copies counts once."
        )
    if is_unsplit:
        yield "Extra views or a second model would need images of their own to be fitted on."
    if options.target_accuracy:
        yield (
            f"That is certified by Learn then Test with {1 - RISK:.1%} confidence, for images like "
            "these. It is an accuracy over all classes together, not for each."
        )
    if options.stream:
        yield "The figures are for frames taken singly. `edgetta bench --stream` scores the stream."
    if options.policy != STAGED:
        return
    budget = fitter.budget
    if options.second and SECOND not in policy.models:
        yield "The second model gains nothing within this budget, so it was not copied in."
    elif not options.second and after.gain < 0.01 and after.top1 < 0.99 and not options.keep_label:
        yield (
            "Views gain under a point here, and a second model may gain more: finetune and export "
            "an unlike one, such as hf:facebook/dinov2-small, and give it as --second."
        )
    if policy.looks[1:] == () and SECOND not in policy.models and budget.limit > budget.one_pass:
        rest = ", so only confidence is adjusted" * (policy.stages[0].views == (FIRST,))
        yield f"More views did not help on these images{rest}."
    least_gain, most_gain = after.gain_interval
    if most_gain < 0 and not policy.costs:
        yield "This is less accurate than one full-size pass. A larger budget would lose less."
    elif after.passes > 1.05 and least_gain <= 0 and not (policy.keep_label or policy.costs):
        yield "The gain is within the noise of so few images. `edgetta bench` on more would tell."
    # A GPU that runs a batch in about the time of one view gains nothing from small views.
    if (advice := fitter.build_advice()) and not budget.has_cheap_batches:
        yield advice
