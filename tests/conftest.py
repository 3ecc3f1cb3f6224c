import os
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGETTA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("EDGETTA_DATA"):
        pytest.skip("set EDGETTA_DATA to the folder of real images and models")
    return Path(os.environ["EDGETTA_DATA"]).absolute()


@pytest.fixture
def machine(monkeypatch):
    """A fake clock, whose `now` each CPU pass moves on by `pace` seconds."""
    from edgetta.backends.cpu import CpuBackend

    machine, run = SimpleNamespace(now=0.0, pace=0.001), CpuBackend.run

    def timed(backend, views, rows, *inspect):
        machine.now += machine.pace * len(views) * len(rows)
        return run(backend, views, rows, *inspect)

    monkeypatch.setattr(CpuBackend, "run", timed)
    monkeypatch.setattr("edgetta.runtime.answering.time_batches", lambda *_: {1: 0.001})
    return machine


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from edgetta.backends.registry import why_not

        if (reason := why_not("tensorrt")) and why_not("cuda"):
            pytest.skip(str(reason))


@pytest.fixture(scope="session")
def val_set(tmp_path_factory):
    from tests.support import make_set

    return make_set(tmp_path_factory.mktemp("sets") / "val.npz", 300)


@pytest.fixture(scope="session")
def thrifty(tmp_path_factory, val_set):
    """A tiny bundle whose default policy starts small, to cost 0.8 passes. Copy it to change it."""
    from tests.support import fit_policy, make_resizable_bundle

    bundle = make_resizable_bundle(tmp_path_factory.mktemp("thrifty") / "bundle")
    fit_policy(bundle, val_set, budget=0.8)
    return bundle


@pytest.fixture(scope="session")
def calibrated(tmp_path_factory, val_set):
    """A tiny bundle whose default policy was fitted to two passes. Copy it before changing it."""
    from tests.support import fit_policy, make_bundle

    bundle = make_bundle(tmp_path_factory.mktemp("calibrated") / "bundle")
    fit_policy(bundle, val_set, budget=2.0)
    return bundle
