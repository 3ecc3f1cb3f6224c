import numpy as np

from edgetta.policy.looks import Look
from edgetta.policy.presets import FIRST
from edgetta.policy.schema import MAIN
from edgetta.replay.examples import Examples, FittedLook, Recorded
from edgetta.teach.layer import fit_correction


def test_a_new_class_is_recognised_in_photos_other_than_its_five():
    """With 200 features, a fit can tell any five photos from the rest by their noise."""
    random = np.random.default_rng(0)
    means = random.normal(0, 0.3, (5, 200))

    def seen(labels):
        features = (means[labels] + random.normal(size=(len(labels), 200))).astype(np.float32)
        return (features @ means[:4].T).astype(np.float32), features

    labels, unseen = np.repeat(np.arange(5), [250] * 4 + [5]), np.arange(2500) % 5
    rows, is_new = np.arange(len(labels)), labels == 4
    looks = {FittedLook(Look(MAIN, FIRST), None): Recorded(rows, *seen(labels), rows, rows)}
    examples = Examples(labels, rows, rows, is_new.astype(int), is_new, is_new, looks)
    logits, features = seen(unseen)
    after = fit_correction(examples, MAIN, 5, 1).apply(logits, features).argmax(axis=1) == unseen
    before = logits.argmax(axis=1) == unseen
    assert after[unseen == 4].mean() > 0.55
    assert after[unseen < 4].mean() > before[unseen < 4].mean() - 0.01
