"""Start-up, idle CPU, folder throughput, memory over time and calibration at scale. Linux only."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import edgetta
from benchmarks.gpu import medians
from benchmarks.publish import publish, table
from benchmarks.setups import SETUPS, WORK, bundle_path, calibrated, data_path
from edgetta.backends.cpu import cpu_session
from edgetta.bundle.manifest import INPUT, OUTPUT
from edgetta.cli.predict.images import POOLED
from edgetta.imaging.files import find_images
from edgetta.runtime.timing import synthetic_frame
from tests.support import fit_policy, make_bundle, make_images, make_set

Row = tuple[str, str]

START = """
import sys, time
marks = [time.perf_counter()]
from edgetta import load
import numpy
marks.append(time.perf_counter())
load(sys.argv[1], "cpu").predict(numpy.zeros((720, 1280, 3), "uint8"))
print(*numpy.diff([*marks, time.perf_counter()]))
"""
# The kernel's peak-memory figure for a child starts at its parent's, so the child reads its own.
COMMAND = """
import atexit, re, edgetta.cli
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
edgetta.cli.main()
"""


def command(*arguments: object, **environment: str) -> tuple[float, float]:
    """The seconds and peak MiB of one edgetta command."""
    start = time.perf_counter()
    words = [sys.executable, "-c", COMMAND, *map(str, arguments)]
    output = subprocess.check_output(words, env=os.environ | environment)
    return time.perf_counter() - start, int(output.split()[-1]) / 1024


def start_and_idle() -> list[Row]:
    folder = calibrated(SETUPS["resnet18"], 1.5)
    runs = [
        subprocess.check_output([sys.executable, "-c", START, folder]).split() for _ in range(5)
    ]
    imported, answered = np.median(np.array(runs, float), axis=0)
    with edgetta.load(folder, "cpu") as classifier:
        idle = 0.0
        for _ in range(30):
            classifier.predict(synthetic_frame())
            before = time.process_time()
            time.sleep(0.05)
            idle += time.process_time() - before
    return [
        ("`from edgetta import load`", f"{imported:.2f} s"),
        ("ResNet-18, `load` to the first answer", f"{answered:.2f} s"),
        ("CPU in the 50 ms after each frame", f"{idle / 1.5:.1%} of a core"),
    ]


def one_pass() -> list[Row]:
    folder = bundle_path(SETUPS["resnet18"])
    session, frame = cpu_session((folder / "model.onnx").read_bytes()), synthetic_frame()
    ready = {INPUT: np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    with edgetta.load(folder, "cpu", policy="single") as classifier:
        bare, ours = medians(
            500, lambda: session.run([OUTPUT], ready), lambda: classifier.predict(frame)
        )
    figure = f"{ours:.1f} ms, {ours / bare:.2f} times the bare session's {bare:.1f}"
    return [("ResNet-18, one pass from a 720p frame; medians of 500", figure)]


def throughput() -> list[Row]:
    folder, photos = WORK / "resnet50-imagenet", data_path("imagenet-sample")
    if not folder.exists():
        command("export", "resnet50.a1_in1k", "-o", folder)
    session, count = cpu_session((folder / "model.onnx").read_bytes()), len(find_images([photos]))

    def bare(batch: int, runs: int) -> float:
        ready = {INPUT: np.zeros((batch, 3, 224, 224), np.float32)}
        session.run(None, ready)
        start = time.perf_counter()
        for _ in range(runs):
            session.run(None, ready)
        return batch * runs / (time.perf_counter() - start)

    def ours() -> tuple[float, float]:
        """Images a second: in all, and from the first pool's last row to the last row."""
        words = "-m", "edgetta", "predict", "--engine", folder, photos, "--backend", "cpu"
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE) as process:
            marks = [time.perf_counter() for _ in process.stdout or ()]
        return count / (time.perf_counter() - start), (count - POOLED) / (
            marks[-1] - marks[POOLED - 1]
        )

    turns = [(max(bare(1, 40), bare(10, 4)), *ours()) for _ in range(3)]
    limit, *rates = np.median(turns, axis=0)
    titles = "ResNet-50, `predict FOLDER` on 200 photos, start-up included", "Once it has started"
    return [
        (title, f"{rate:.1f} images/s, {rate / limit:.0%} of the bare engine's {limit:.1f}")
        for title, rate in zip(titles, rates, strict=True)
    ]


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def endurance() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder, frames = make_bundle(Path(name, "bundle")), make_images(1000, size=24)[0]
        fit_policy(folder, make_set(Path(name, "val.npz"), 300))
        marks = []
        with edgetta.load(folder, "cpu", deadline_ms=5, max_mean_passes=1.5) as classifier:
            for _ in range(100):
                for at, frame in enumerate(frames):
                    classifier.predict(frame, roi=(at % 3, at % 5, 16 + at % 7, 16 + at % 4))
                marks.append(resident_mib())
    figure = f"{marks[4]:.1f} and {marks[-1]:.1f} MiB"
    return [("Tiny model, resident memory after 5,000 and 100,000 frames", figure)]


def scale() -> list[Row]:
    rows = []
    for count in 1000, 10_000:
        with tempfile.TemporaryDirectory() as name:
            folder = make_bundle(Path(name, "bundle"), classes=1000)
            data = make_set(Path(name, "val.npz"), count, classes=1000)
            seconds, peak = command(
                "calibrate", "--engine", folder, "--data", data, EDGETTA_CACHE=name
            )
        title = f"Tiny model, `calibrate` on {count:,} images of 1,000 classes"
        rows.append((title, f"{seconds:.0f} s, {peak:.0f} MiB"))
    return rows


def large_photos() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        photos, folder = Path(name, "photos"), make_bundle(Path(name, "bundle"), size=224)
        photos.mkdir()
        Image.fromarray(make_images(1, size=600)[0][0]).resize((8660, 5774)).save(photos / "0.jpg")
        for number in range(1, 30):
            shutil.copy(photos / "0.jpg", photos / f"{number}.jpg")
        _, peak = command("predict", "--engine", folder, photos)
    return [("Tiny model, `predict FOLDER` on thirty 50-megapixel photos", f"{peak:.0f} MiB")]


if __name__ == "__main__":
    for part in (start_and_idle, one_pass, throughput, endurance, scale, large_photos):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            publish("speed.md", part.__name__, table(["", "Measured"], part()))
