import numpy as np

from edgetta.policy.looks import Look
from edgetta.policy.presets import FIRST
from edgetta.policy.schema import MAIN
from edgetta.replay.examples import Examples, FittedLook, Recorded
from edgetta.teach.head_start import head_starts
from edgetta.teach.layer import fit_correction
from edgetta.teach.recording import corrected


def recall_and_loss(seed, old_images):
    """Of a fifth class, taught from five photos, without its head start and with it."""
    random = np.random.default_rng(seed)
    means = random.normal(0, 0.3, (5, 200))

    def seen(labels):
        features = (means[labels] + random.normal(size=(len(labels), 200))).astype(np.float32)
        return (features @ means[:4].T).astype(np.float32), features

    labels, unseen = np.repeat(np.arange(5), [old_images] * 4 + [5]), np.arange(2500) % 5
    rows, is_new = np.arange(len(labels)), labels == 4
    looks = {FittedLook(Look(MAIN, FIRST), None): Recorded(rows, *seen(labels), rows, rows)}
    examples = Examples(labels, rows, rows, is_new.astype(int), is_new, is_new, looks)
    parts = [
        (own, {MAIN: fit_correction(examples.take(rows[~own]), MAIN, 5, 1)})
        for own in rows % 5 == np.arange(5)[:, None]
    ]
    rises = head_starts(examples, corrected(examples, 5, parts), MAIN, rows >= 0, 1)
    logits, features = seen(unseen)
    after = fit_correction(examples, MAIN, 5, 1).apply(logits, features)
    before = np.mean((logits.argmax(axis=1) == unseen)[unseen < 4])
    rights = (each.argmax(axis=1) == unseen for each in (after, after + rises))
    return [(right[unseen == 4].mean(), before - right[unseen < 4].mean()) for right in rights]


def mean_of_draws(old_images):
    return np.mean([recall_and_loss(seed, old_images) for seed in range(4)], axis=0)


def test_a_new_class_is_recognised_in_photos_other_than_its_five():
    """With 200 features, a fit can tell any five photos from the rest by their noise."""
    (plain, _), (recall, loss) = mean_of_draws(250)
    assert recall > plain + 0.15 and loss < 0.005


def test_a_class_that_would_cost_the_others_over_a_point_is_lowered(monkeypatch):
    """The fit's own few old images all lie far from it, so those would leave room."""
    monkeypatch.setattr("edgetta.teach.layer._moved_copies", lambda *_: [])  # they lower it too
    (_, plain), (recall, loss) = mean_of_draws(40)
    assert plain > 0.01 > loss and recall > 0.6
