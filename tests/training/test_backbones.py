"""Training on token models, models of a hub and the caller's own modules. All are tiny, and built here."""

import copy
import json
import shutil

import pytest
import timm
import torch
from torch import nn

from tests.support.runtime import run_onnx
from tests.training.conftest import TINY, train
from ubnet_fast import UBNet, training
from ubnet_fast.training import TrainingError
from ubnet_fast.training.backbones import capacity
from ubnet_fast.training.backbones.attention import evidence
from ubnet_fast.training.backbones.network import Base
from ubnet_fast.training.backbones.origin import supplied
from ubnet_fast.training.backbones.preprocessing import Preprocessing
from ubnet_fast.training.settings import Settings

IMAGES = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8, "patch_size": 4}
FROZEN = {"pretrained": True, "base_epochs": 0, "epochs": 1}


def base_of(module):
    return Base(supplied(module).build(16, True), 2, Settings(), Preprocessing(16, False, [0] * 3, [1] * 3)).eval()


def saved(folder, model_type, auto="AutoModelForImageClassification", processor=None, **options):
    """A model of transformers, as a repository holds it."""
    transformers = pytest.importorskip("transformers")
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(model_type, **options)).eval()
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor or {"do_normalize": False}))
    return model


def opened(data, folder, **settings):
    """The repository is gone when the run is loaded."""
    train(data, folder / "run", backbone=f"hf:{folder / 'repository'}", **FROZEN | settings)
    shutil.rmtree(folder / "repository")
    return training.load(folder / "run")


def test_a_vit_of_transformers_keeps_its_class_token_and_its_preprocessing_and_exports(data, tmp_path):
    processor = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "resample": 3, "size": 32}
    theirs = saved(tmp_path / "repository", "vit", processor=processor, image_size=32, **VIT | {"num_hidden_layers": 1})
    model = opened(data, tmp_path)
    expected = theirs((IMAGES - 0.5) / 0.25, interpolate_pos_encoding=True).logits
    torch.testing.assert_close(theirs.classifier(model.base.features(IMAGES).last), expected)
    assert model.preprocessing.interpolation == "bicubic"
    training.export(tmp_path / "run", tmp_path / "model.onnx")
    torch.testing.assert_close(run_onnx(tmp_path / "model.onnx", [IMAGES])[0], model(IMAGES), rtol=1e-4, atol=1e-4)


def test_a_vit_of_transformers_takes_the_size_of_its_checkpoint(data, tmp_path):
    theirs = saved(tmp_path / "mine", "vit", image_size=16, **VIT)
    saved(tmp_path / "repository", "vit", image_size=32, **VIT)
    torch.save(theirs.state_dict(), tmp_path / "mine.pt")
    model = opened(data, tmp_path, base_checkpoint=tmp_path / "mine.pt", image_size=None, classes=["cat", "dog"])
    assert model.preprocessing.size == 16
    torch.testing.assert_close(model.base(IMAGES), theirs(IMAGES).logits)


def test_of_clip_the_vision_tower_is_taken(data, tmp_path):
    towers = {"vision_config": VIT | {"image_size": 16}, "text_config": VIT | {"vocab_size": 8}}
    theirs = saved(tmp_path / "repository", "clip", "AutoModel", **towers)
    assert len(UBNet(f"hf:{tmp_path / 'repository'}", 2).taps) == 2
    last = opened(data, tmp_path).base.features(IMAGES).last
    torch.testing.assert_close(last, theirs.vision_model(IMAGES).pooler_output)


def test_a_resnet_of_transformers_is_fine_tuned_from_its_checkpoint(data, tmp_path):
    theirs = saved(tmp_path / "repository", "resnet", embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
    torch.save(theirs.state_dict(), tmp_path / "mine.pt")
    train(data, tmp_path / "kept", backbone=theirs, base_checkpoint=tmp_path / "mine.pt", normalize=False, **FROZEN)
    torch.testing.assert_close(training.load(tmp_path / "kept", backbone=theirs).base(IMAGES), theirs(IMAGES).logits)
    base = opened(data, tmp_path, base_epochs=1).base
    assert [tap.name for tap in base.taps] == ["embedder", "encoder.stages.0", "encoder.stages.1"]
    assert not torch.equal(*(next(x.parameters()) for x in (base.backbone, theirs)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mine"}, "no such code is run"),
        ({"num_hidden_layers": 3}, "lacks 16 of ViTModel's weights"),
        ({"attn_implementation": "someone/kernel", "_attn_implementation": "someone/kernel"}, None),
    ],
)
def test_no_code_of_a_repository_runs_and_no_weight_is_left_random(changes, message, data, tmp_path):
    saved(repository := tmp_path / "repository", "vit", image_size=16, **VIT)
    (repository / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}}
    config = json.loads((repository / "config.json").read_text())
    (repository / "config.json").write_text(json.dumps(config | own | changes))
    if message:
        with pytest.raises(TrainingError, match=message):
            opened(data, tmp_path)
    else:
        assert "someone" not in str(opened(data, tmp_path).record)
    assert not (tmp_path / "ran").exists()


def test_a_timm_model_of_the_hub_loads_without_it(data, tmp_path, monkeypatch):
    known = {"input_size": [3, 32, 32], "fixed_input_size": True, "mean": [0.25] * 3}
    hub = known, "test_vit", {"depth": 2, "patch_size": 4}
    monkeypatch.setattr(timm.models, "load_model_config_from_hf", lambda name: hub)
    train(data, tmp_path, backbone="hf-hub:someone/model", base_epochs=1, epochs=1)
    monkeypatch.delattr(timm.models, "load_model_config_from_hf")
    base = training.load(tmp_path).base
    assert [tap.name for tap in base.taps] == ["blocks.0", "blocks.1"] and base.mean.unique().tolist() == [0.25]
    torch.testing.assert_close(base.features(IMAGES).last, base.backbone((IMAGES - base.mean) / base.std))


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 6, 3, stride=2))
        self.spare, self.decide = nn.Parameter(torch.ones(1)), nn.Linear(6, 2)

    def forward(self, images):
        return self.decide(self.backbone(images).mean(dim=(2, 3)))


def test_the_callers_module_is_copied_and_is_needed_again(data, finished, tmp_path):
    mine, run = Mine(), tmp_path / "run"
    before = copy.deepcopy(mine.state_dict())
    metrics = train(data, run, backbone=mine, pretrained=True)
    torch.testing.assert_close(mine.state_dict(), before, rtol=0, atol=0)
    assert all(layer.training and not layer._forward_hooks for layer in mine.modules())
    assert training.evaluate(run, backbone=Mine(), device="cpu", quiet=True) == metrics
    assert training.load(run, backbone=Mine()).base.shapes.last == 6
    with pytest.raises(TrainingError, match=r"the caller's own Mine\. .* backbone="):
        training.load(run)
    audited = training.audit(run, tmp_path / "audit", backbone=Mine(), pretrained=False, device="cpu", quiet=True)
    assert len(audited["conflict"]) == 24
    with pytest.raises(TrainingError, match="builds its own backbone"):
        training.load(finished, backbone=mine)
    with pytest.raises(TrainingError, match="the backbone's weights changed"):
        train(data, run, backbone=Mine(), pretrained=True, resume=True)

    settings = TINY | {"backbone": mine, "pretrained": True, "device": "cpu", "quiet": True}
    training.compare(data, tmp_path / "study", methods=["ubnet", "probe"], seeds=[1, 0], **settings)
    states = (training.load(x, backbone=Mine()).state_dict() for x in (tmp_path / "study/seed-0/ubnet", run))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_module_keeps_its_classifier_from_its_checkpoint(data, tmp_path):
    mine = Mine()
    torch.save({f"module.{name}": x for name, x in mine.state_dict().items()}, tmp_path / "mine.pt")
    train(data, tmp_path / "run", backbone=Mine(), base_checkpoint=tmp_path / "mine.pt", normalize=False, **FROZEN)
    torch.testing.assert_close(training.load(tmp_path / "run", backbone=Mine()).base(IMAGES), mine(IMAGES))


@pytest.mark.parametrize(("name", "options"), [("test_resnet", {}), ("test_vit", {"img_size": 16, "patch_size": 4})])
def test_the_last_features_of_a_list_of_maps_are_the_last_maps_means(name, options):
    module = timm.create_model(name, features_only=True, **options).eval()
    levels, last = base_of(module).features(IMAGES)
    torch.testing.assert_close(last, module(IMAGES)[-1].mean(dim=(2, 3)))
    assert [level.shape[1] for level in levels] == [level.shape[1] for level in module(IMAGES)]


def test_what_gets_no_gradient_is_frozen_for_several_processes():
    base = base_of(Mine())
    base.freeze_unused(16)
    assert [name for name, x in base.named_parameters() if not x.requires_grad] == ["backbone.spare"]


@pytest.mark.parametrize("channels", [3, 8])
def test_a_strided_pointwise_convolution_never_trains_in_channels_last(channels):
    """oneDNN would corrupt the heap. It chooses by the layouts of the input and the weight that were saved."""
    layers = nn.Sequential(nn.Conv2d(3, channels, 3, padding=1), nn.Conv2d(channels, 48, 1, stride=2))
    base, nodes = base_of(layers).place(torch.device("cpu")), []
    base.backbone[1].register_forward_hook(lambda module, args, output: nodes.append(output.grad_fn))
    logits = base(IMAGES.contiguous(memory_format=torch.channels_last))
    assert nodes[0]._saved_input.is_contiguous() and nodes[0]._saved_weight.stride() == (channels, 1, 1, 1)
    logits.sum().backward()
    assert [x.grad.stride() for x in base.parameters()] == [x.stride() for x in base.parameters()]


def test_a_batch_that_cannot_fit_is_refused_before_it_is_tried(data, tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "capacity", lambda device: 10**9)
    # 24 images of 2,000 px, and the input and the output of the stem's batch norm: 32 channels of 1,000 px each.
    needed = 24 * 4 * (3 * 2000**2 + 2 * 32 * 1000**2) / 1e9
    with pytest.raises(TrainingError, match=rf"at least {needed:.1f} GB for 24 images .* smaller --image-size"):
        train(data, tmp_path, image_size=2000, base_epochs=0)


def test_an_allocation_that_fails_gets_a_clear_error(data, tmp_path, monkeypatch):
    monkeypatch.setattr(Base, "forward", lambda self, images: torch.empty(2**55))
    with pytest.raises(TrainingError, match="memory ran out; try a smaller --image-size"):
        train(data, tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "place"),
    [
        ("test_vit", {"depth": 2, "reg_tokens": 2}, "blocks.1.norm1"),
        ("test_vit", {"depth": 2, "global_pool": "avg", "fc_norm": False}, "norm"),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 6, "depths": [1], "num_heads": [1], "window_size": 2}, "norm"),
    ],
)
def test_a_transformers_evidence_is_taken_where_its_patches_still_matter(name, options, place):
    base = base_of(timm.create_model(name, img_size=16, patch_size=4, **options))
    seen = []
    with base.backbone.get_submodule(place).register_forward_hook(lambda module, args, output: seen.append(output)):
        logits = base(IMAGES)
    (gradient,) = torch.autograd.grad((logits[:, 1] - logits.mean(1)).sum(), seen)
    products = (gradient * seen[0]).detach().sum(-1).flatten(1)[:, -16:]
    for target, expected in enumerate([(-products).relu(), products.relu()]):
        found = evidence(base.requires_grad_(False), IMAGES, torch.full([3], target))
        torch.testing.assert_close(found, (expected / expected.amax(1, keepdim=True)).nan_to_num().view(3, 4, 4))
    assert products.all()


@pytest.mark.parametrize(("pretrained", "eps"), [(True, 1e-3), (False, 1e-5)])
def test_a_run_opens_as_the_network_that_timm_built_for_its_weights(pretrained, eps, data, tmp_path, monkeypatch):
    """timm gives FBNet-C other batch norms when it loads the published weights."""

    def epsilons(run):
        return {x.eps for x in training.load(run).modules() if isinstance(x, nn.BatchNorm2d)}

    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    assert timm.create_model("fbnetc_100", pretrained=pretrained).bn1.eps == eps
    settings, first = {"backbone": "fbnetc_100", "image_size": 32, "base_epochs": 0, "epochs": 1}, tmp_path / "first"
    train(data, first, pretrained=pretrained, **settings)
    assert epsilons(first) == {eps}
    # As a release wrote it, which kept no options.
    (first / "run.json").write_text(json.dumps(json.loads((first / "run.json").read_text()) | {"architecture": None}))
    train(data, tmp_path / "second", base_checkpoint=first / "model.safetensors", **settings)
    assert epsilons(first) == epsilons(tmp_path / "second") == {eps}
