import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_info

import edgetta
from edgetta.bundle.read import open_bundle
from edgetta.data.sets import open_set
from edgetta.errors import EdgettaError
from edgetta.export.finetune.head import Head, HeadTrial
from edgetta.export.finetune.layers import find_head, install_head
from edgetta.export.finetune.pipeline import finetune
from edgetta.export.models.published import PublishedModel
from edgetta.export.models.torch_model import TorchModel
from edgetta.export.pipeline import export_bundle
from edgetta.imaging.views import Preprocessing
from edgetta.options.export import ExportOptions, FinetuneOptions
from tests.export.models import SETTINGS, Tiny, factory, rows, write_set
from tests.support import run_cli


def clusters(count, noise, width=12):
    random = np.random.RandomState(0)
    labels = np.arange(count) % 4
    return 5 + random.randn(4, width)[labels] + noise * random.randn(count, width), labels


def accuracy(trial, labels):
    return np.mean(trial.held_out.guesses == labels[trial.held_out.rows])


def test_fitting_a_head_leaves_the_callers_thread_pools_as_they_were():
    before = threadpool_info()
    HeadTrial(*clusters(100, 2), 4).fit()
    assert threadpool_info() == before


@pytest.mark.parametrize(("count", "noise", "width"), [(400, 2, 12), (60, 5, 90)])
def test_the_head_is_the_optimum_that_scikit_learn_finds(count, noise, width):
    features, labels = clusters(count, noise, width)
    trial = HeadTrial(features, labels, 4)
    head = trial.fit()
    inverse = 1 / (trial.strength * len(labels) * features.var(axis=0).mean())
    reference = LogisticRegression(C=inverse, tol=1e-9, max_iter=5000).fit(features, labels)
    found = torch.tensor(trial.temperature * (features @ head.weight.T + head.bias)).softmax(1)
    np.testing.assert_allclose(found, reference.predict_proba(features), atol=3e-3)


def test_noisier_features_get_a_stronger_penalty():
    clean, noisy = (HeadTrial(*clusters(200, noise, 60), 4) for noise in (0.5, 20))
    assert noisy.strength > 30 * clean.strength
    assert (len(clean.held_out.rows), accuracy(clean, np.arange(200) % 4)) == (200, 1.0)


def test_copies_of_a_frame_are_held_out_together():
    features, labels = (np.repeat(part, 5, axis=0) for part in clusters(60, 100, 80))
    assert accuracy(HeadTrial(features, labels, 4), labels) > 0.9
    assert accuracy(HeadTrial(features, labels, 4, groups=np.arange(300) // 5), labels) < 0.6


def test_features_that_never_vary_give_the_commonest_class():
    head = HeadTrial(np.ones((9, 20)), np.arange(9).clip(0, 1), 2).fit()
    assert not head.weight.any() and head.bias.argmax() == 1


def test_one_image_of_each_class_is_enough():
    features, labels = clusters(4, 0.1)
    head = HeadTrial(features, labels, 4).fit()
    assert (features @ head.weight.T + head.bias).argmax(1).tolist() == [0, 1, 2, 3]


def test_the_checkpoint_needs_no_flags_and_carries_its_training_images(tmp_path):
    train, val = write_set(tmp_path / "train"), write_set(tmp_path / "val", seed=1)
    checkpoint = tmp_path / "new" / "head.safetensors"
    finetune(
        FinetuneOptions(factory("tiny"), output=checkpoint, data=train, crop_pct=0.8, **SETTINGS)
    )
    result = export_bundle(
        ExportOptions(factory("tiny"), tmp_path / "b", checkpoint=checkpoint, data=val)
    )
    assert rows(result)["top-1 fp32"][0] == "100.00%"
    assert rows(result)["crop_pct"] == ("0.8", "checkpoint")
    bundle = open_bundle(result.path)
    assert bundle.manifest.labels == ("blue", "green", "red")
    assert bundle.read(bundle.manifest.training_images) == b"".join(open_set(train).digests)

    (tmp_path / "labels.txt").write_text("red\ngreen\nblue")
    with pytest.raises(EdgettaError, match="another order"):
        export_bundle(
            ExportOptions(
                factory("tiny"),
                tmp_path / "b",
                checkpoint=checkpoint,
                labels=tmp_path / "labels.txt",
            )
        )
    with safe_open(checkpoint, "pt") as file:
        card = file.metadata()["edgetta"].replace('"format_version":3', '"format_version":4')
    save_file(load_file(checkpoint), tmp_path / "newer", {"edgetta": card})
    with pytest.raises(EdgettaError, match="format 4"):
        export_bundle(ExportOptions(factory("tiny"), tmp_path / "b", checkpoint=tmp_path / "newer"))


def test_a_backbone_with_no_head_stays_frozen_and_is_never_overwritten(tmp_path):
    backbone = {k: v for k, v in Tiny(seed=3).state_dict().items() if not k.startswith("head")}
    source, output = tmp_path / "backbone.safetensors", tmp_path / "out.safetensors"
    save_file(backbone, source)
    data = write_set(tmp_path / "data", "ab")
    with pytest.raises(EdgettaError, match="cannot be its"):
        finetune(
            FinetuneOptions(
                factory("tiny"), output=source, checkpoint=source, data=data, **SETTINGS
            )
        )
    finetune(
        FinetuneOptions(factory("tiny"), output=output, checkpoint=source, data=data, **SETTINGS)
    )
    written = load_file(output)
    assert all(torch.equal(written[key], value) for key, value in backbone.items())
    assert written["head.weight"].shape == (2, 8)


def test_only_an_unchanged_checkpoint_of_finetunes_is_replaced(tmp_path, capsys):
    head = tmp_path / "head.safetensors"
    words = "finetune", factory("tiny"), "--data", write_set(tmp_path / "data"), "-o", head
    words += "--input-size", 16, "--mean", 0.5, "--std", 0.25
    assert [run_cli(capsys, *words).code for _ in range(2)] == [0, 0]
    head.write_bytes(changed := head.read_bytes()[:-1] + b"?")
    assert "--overwrite" in run_cli(capsys, *words).err and head.read_bytes() == changed
    assert run_cli(capsys, *words, "--overwrite").code == 0 and head.read_bytes() != changed


@pytest.mark.parametrize(
    "names", [("Defect", "defect"), ("hex_bolt", "hex bolt"), ("7", "007"), ("1", "1.0")]
)
def test_two_spellings_of_a_class_are_not_learnt_as_two(tmp_path, names):
    data = np.zeros((3, 16, 16, 3), np.uint8), [*names, "ok"]
    with pytest.raises(EdgettaError, match="spell it one way") as error:
        edgetta.finetune(Tiny(), data, tmp_path / "head", **SETTINGS)
    assert all(repr(name) in error.value.cause for name in names) and not list(tmp_path.iterdir())


def test_a_model_that_does_not_end_in_its_head_is_refused(tmp_path):
    data = write_set(tmp_path / "data")
    with pytest.raises(EdgettaError, match="does not end in a linear layer"):
        finetune(
            FinetuneOptions(factory("softmax"), output=tmp_path / "out", data=data, **SETTINGS)
        )


def test_a_distilled_models_two_heads_share_the_fitted_one():
    from timm.models.deit import VisionTransformerDistilled

    module = VisionTransformerDistilled(16, 8, embed_dim=8, depth=1, num_heads=2).eval()
    network = TorchModel(
        PublishedModel(module), Preprocessing((3, 16, 16), (0,) * 3, (1,) * 3), [], None, {}
    )
    weight, bias, inputs = torch.randn(3, 16), torch.randn(3), torch.randn(2, 3, 16, 16)
    install_head(find_head(network), Head(weight.numpy(), bias.numpy()))
    wanted = module.forward_features(inputs)[:, :2].flatten(1) @ weight.T + bias
    np.testing.assert_allclose(network.run(inputs.numpy()), wanted.detach(), atol=1e-5)


def test_a_rare_class_that_is_not_learnt_is_not_hidden(tmp_path, caplog):
    images = np.random.default_rng(0).integers(0, 256, (1000, 16, 16, 3), np.uint8)
    data = images, ["ok"] * 900 + ["defect"] * 100
    result = finetune(
        FinetuneOptions(factory("tiny"), output=tmp_path / "head", data=data, **SETTINGS)
    )
    assert (rows(result)["top-1"][0], rows(result)["balanced accuracy"][0]) == ("90.00%", "50.00%")
    assert result.to_dict()["classes"][0] == {
        "label": "defect",
        "images": 100,
        "recall": 0,
        "precision": None,
    }
    assert "near chance" in caplog.text and "Weakest classes" in str(result)


def fitted_weights(folder):
    torch.manual_seed(0)
    return load_file(edgetta.finetune(Tiny(), write_set(folder), folder / "head", **SETTINGS).path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_that_fails_leaves_the_work_to_the_cpu(tmp_path, monkeypatch, caplog):
    plain = fitted_weights(tmp_path / "a")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    torch.testing.assert_close(fitted_weights(tmp_path / "b"), plain)
    assert "fails on the GPU" in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU that torch sees")
def test_a_gpu_computes_the_features(tmp_path, monkeypatch, caplog):
    torch.cuda.reset_peak_memory_stats()
    on_gpu = fitted_weights(tmp_path / "a")
    assert torch.cuda.max_memory_allocated() and "fails on the GPU" not in caplog.text
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.testing.assert_close(on_gpu, fitted_weights(tmp_path / "b"), atol=0.1, rtol=0.1)
