"""The default fit's constants, each with its reason. Losses are in errors a frame."""

# The survey

MOST_IMAGES = 2000
"""More cost time, and hardly change the choice."""
RIVALS = 12
"""Classes kept for each image, so that the search does not grow with their number."""
SMALLEST_POOL, USUAL_POOL = 0.4, 0.6
"""The share of the images, hardest first, that later looks run on. On fewer the choice is noisy;
more cost passes, and are rarely sent on under a small budget."""
USUAL_EXTRA_PASSES = 5
"""About how many a frame gets if it gets any. A larger budget needs a larger pool."""
STRICTNESS = 12.0
"""A look whose loss is 6% over the best one's has half the weight in the judge."""
TINY_INPUT = 64
"""Up to this many pixels a side, crops cost a model accuracy, and shifts do not."""

# The chains

TRUST_IN_LABELS_FOR_LOOKS = 0.5
"""The rest goes to the judge. Every image bears on a look's likelihood, so labels say much."""
LOOK_WEIGHTS = (0.5, 1, 2, 4)
"""Tried for a new look, as multiples of the mean weight of those before it."""
MODEL_WEIGHTS = (0.125, 0.25, *LOOK_WEIGHTS, 8)
"""The same for another model's first look, since that may be far weaker or far stronger."""
COST_EXPONENTS = (1.0, 0.0)
"""A chain ranks looks by gain / cost ** this. Small budgets want the first, large the second."""
COARSE_LAYOUTS = ((1, 9), (1, 3, 6), (2, 8), (4, 6), (10,))
"""Looks in each stage, where a batch costs about what one look does."""
RESIZING = 0.15
"""Of a pass: about what a CPU takes to make a view, which is as much for a small one."""

# The gates

TRUST_IN_LABELS_FOR_GATES = 0.15
"""Only the few images whose label changes bear on a gate, so labels say little."""
LEAST_PRICE, MOST_PRICE = 0.0005, 0.3
"""Of a pass. Gates are tried at prices between these, and what gains less is never bought."""
RISK_OF_SMALL = 0.001
"""A cheap first look must win by this. Its sure mistakes are rare, so a few images hide some."""
LEAST_IMAGES_FOR_SMALL = 150
"""Fewer can hide that a cheap first look loses many points. It then needs a budget under a pass."""
PRICE_OF_A_SECOND = 0.001
"""A policy with a second model must win by this, since that takes memory and time to build."""
LEAST_ANSWERED_BY_A_SECOND = 0.1
"""The share of frames that a second model must answer alone if it goes first. Otherwise even a
useless one could lead, and win by the luck of the looks that follow it."""
ERRORS_HELD_BACK = 0.7
"""Standard errors of the mean cost, so that unseen images keep the budget too."""

# The temperatures

SHRINKAGE = 10.0
"""Pulls each stage's temperature toward the common one, as about 20 images would."""
