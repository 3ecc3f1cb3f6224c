"""Raising the logits of added classes, as far as the other classes can afford.

A fit finds its few photos of a new class far likelier than the next ones, so it would miss most of
those. What a rise costs is judged on images that the fit did not see, since it keeps its own old
images well clear of the new class.
"""

import numpy as np

from edgetta.calibrate.temperature import fit_temperature
from edgetta.policy.fusion import log_softmax
from edgetta.replay.examples import Examples
from edgetta.teach.recording import Logits

_RISES = np.linspace(-3, 1.5, 91)  # calibrated logits; under 0 if the fit alone costs too much
_FEW_PHOTOS = 5  # a class with more is moved less
_MOST_LOST = 0.006  # of the other classes' images, to the new classes
# Near misses count in part, since few images lie near the edge. The fewer there are in all, the
# further out they count: thirty images that are all safe do not show that the next hundred will be.
_LEAST_BLUR, _BLUR_OF_ONE = 0.3, 7  # logits
LEAST_OTHERS = 40  # images of the other classes; with fewer, no rise is known to be safe


def head_starts(
    examples: Examples, unseen: Logits, model: str, allowed: np.ndarray, caution: float
) -> np.ndarray:
    """What to add to each class's bias. Only the `allowed` images have a say."""
    keys = [key for key in examples.looks if key.look.model == model]
    images = np.concatenate([examples.looks[key].rows for key in keys])
    images, firsts = np.unique(images, return_index=True)
    logits, labels = np.concatenate([unseen[key] for key in keys])[firsts], examples.labels[images]
    outputs, found = examples.looks[keys[0]].logits.shape[1], np.zeros(logits.shape[1], np.float32)
    if len(found) > outputs:
        others = allowed[images] & (labels < outputs)
        temperature = fit_temperature(logits[others, :outputs], labels[others])
        room = _room(*np.hsplit(logits[others] / temperature, [outputs]))
        photos = np.bincount(examples.labels[allowed], minlength=len(found))[outputs:]
        share = _FEW_PHOTOS / np.maximum(_FEW_PHOTOS, photos)
        found[outputs:] = temperature * np.clip(
            room, share * _RISES[0], share * _RISES[-1] / caution
        )
    return found


def _room(old: np.ndarray, added: np.ndarray) -> float:
    """From the calibrated logits of the old classes and of the added ones."""
    right = np.exp(log_softmax(old).max(axis=1))  # the chance that there is an answer to lose
    leads = old.max(axis=1) - added.max(axis=1)
    blur = max(_LEAST_BLUR, _BLUR_OF_ONE / np.sqrt(len(leads)))
    taken = (1 + np.tanh((_RISES[:, None] - leads) / (2 * blur))) / 2
    return float(_RISES[(taken * right).mean(axis=1) <= _MOST_LOST].max(initial=_RISES[0]))
