"""Ten-crop accuracy for the cost of one pass, with calibrated confidence, inside a latency cap."""

TYPE_CHECKING = False  # type checkers take this name as true; importing typing would cost time
if TYPE_CHECKING:
    from edgetta.api import Bundle, finetune
    from edgetta.errors import EdgettaError
    from edgetta.runtime.classifier import Classifier, load
    from edgetta.runtime.prediction import Prediction
    from edgetta.runtime.stats import Stats
    from edgetta.runtime.stream import Stream

__version__ = "0.2.0"
__all__ = [
    "Bundle",
    "Classifier",
    "EdgettaError",
    "Prediction",
    "Stats",
    "Stream",
    "finetune",
    "load",
]


def __getattr__(name: str) -> object:
    """Import on first use, so that the command line can catch a Ctrl-C from its first moment."""
    if name not in __all__:
        raise AttributeError(f"module 'edgetta' has no attribute {name!r}")
    from edgetta import api

    globals()[name] = value = getattr(api, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
