"""Trained and published models, against their authors' own results."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from ssmrt.export import export
from ssmrt.export.module.sources import export_source
from ssmrt.models import DepthwiseClassifier, VisionMamba
from ssmrt.runtime import Session
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, assert_agrees, relative_error


def assert_recorded(path, folder, *outputs):
    recorded = np.load(folder / "io.npz")
    for device in ("cpu", "portable"):
        results = Session(path, device=device).run({"input": recorded["input"]})
        for name in outputs:
            assert relative_error(results[name], recorded[name]) < 1e-5


def test_keyword_spotting_mamba(path, shared, mamba_ssm):
    def forward(self, features):
        mixed = self.mamba(self.linear_in(features))
        return self.classifier(mixed.mean(1)), mixed

    folder, outputs = shared / "real" / "mambalite_kws", ["output", "mamba_output"]
    model = Lambda(
        forward,
        linear_in=nn.Linear(40, 64),
        mamba=mamba_ssm.Mamba(64),
        classifier=nn.Linear(64, 10),
    )
    model.load_state_dict(load_file(folder / "weights.safetensors"))
    names = {"input_names": ["input"], "output_names": outputs}
    export(model, torch.randn(1, 10, 40), path, dynamic_shapes=[BATCH_AND_LENGTH], **names)
    assert_recorded(path, folder, *outputs)


class BlazeBlock(nn.Module):
    def __init__(self, inputs, outputs, halves):
        super().__init__()
        self.halves, self.added = halves, outputs - inputs
        self.convs = nn.Sequential(
            nn.Conv2d(inputs, inputs, 3, 1 + halves, padding=1 - halves, groups=inputs),
            nn.Conv2d(inputs, outputs, 1),
        )

    def forward(self, x):
        main, skip = (F.pad(x, (0, 2, 0, 2)), F.max_pool2d(x, 2)) if self.halves else (x, x)
        return F.relu(self.convs(main) + F.pad(skip, (0, 0, 0, 0, 0, self.added)))


class BlazeFace(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [24, 24, 28, 32, 36, 42, 48, 56, 64, 72, 80, 88, 96, 96, 96, 96, 96]
        blocks = [BlazeBlock(*widths[i : i + 2], halves=int(i in (2, 5, 11))) for i in range(16)]
        self.backbone1 = nn.Sequential(nn.Conv2d(3, 24, 5, 2), nn.ReLU(), *blocks[:11])
        self.backbone2 = nn.Sequential(*blocks[11:])
        self.classifier_8, self.regressor_8 = nn.Conv2d(88, 2, 1), nn.Conv2d(88, 32, 1)
        self.classifier_16, self.regressor_16 = nn.Conv2d(96, 6, 1), nn.Conv2d(96, 96, 1)

    def forward(self, image):
        fine = self.backbone1(F.pad(image, (1, 2, 1, 2)))
        coarse = self.backbone2(fine)

        def rows(width, *maps):
            return torch.cat([m.permute(0, 2, 3, 1).reshape(m.size(0), -1, width) for m in maps], 1)

        return {
            "regressors": rows(16, self.regressor_8(fine), self.regressor_16(coarse)),
            "classifiers": rows(1, self.classifier_8(fine), self.classifier_16(coarse)),
        }


@pytest.mark.parametrize("depthwise", ["always", pytest.param("auto", marks=pytest.mark.slow)])
def test_blazeface(path, shared, depthwise):
    folder, model = shared / "real" / "blazeface", BlazeFace()
    model.load_state_dict(load_file(folder / "weights.safetensors"))
    image = torch.rand(1, 3, 128, 128) * 2 - 1
    report = export(model, image, path, input_names=["input"], depthwise=depthwise)
    assert depthwise == "auto" or report.ops == {"DepthwiseConv": 16}
    assert_recorded(path, folder, "regressors", "classifiers")


def test_ultraface_from_an_old_exporter(shared):
    folder = shared / "real" / "ultraface"
    (file,) = folder.glob("*.onnx")
    assert_recorded(file, folder, "scores", "boxes")


@pytest.mark.slow
@pytest.mark.parametrize("build", [VisionMamba, DepthwiseClassifier])
def test_our_own_vision_models(path, build):
    model = build().eval()
    export(model, torch.randn(1, 3, 224, 224), path, dynamic_shapes=[{0: "batch"}])
    assert_agrees(path, model, torch.randn(3, 3, 224, 224))


@pytest.mark.slow
def test_trained_vit(path):
    from transformers import ViTForImageClassification

    try:
        model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    except OSError:
        pytest.skip("needs google/vit-base-patch16-224 from the Hugging Face hub")
    report = export(model, torch.randn(1, 3, 224, 224), path, dynamic_shapes=[{0: "batch"}])
    assert report.ops == {"Attention": 12}
    assert_agrees(path, model, torch.randn(2, 3, 224, 224))


@pytest.fixture
def timm():
    try:
        import timm
    except (ImportError, RuntimeError):
        pytest.skip("needs timm, and a torchvision built for this torch")
    return timm


@pytest.mark.slow
@pytest.mark.parametrize("depthwise", ["auto", "always"])
@pytest.mark.parametrize("name", ["mobilenetv3_large_100", "tf_efficientnet_b0", "convnext_atto"])
def test_timm_architectures(path, timm, name, depthwise):
    model = timm.create_model(name)
    with torch.no_grad():  # untrained, layer scales are near zero and norms know no statistics
        for part in model.modules():
            if isinstance(part, nn.BatchNorm2d):
                part.momentum = 1.0
            if isinstance(getattr(part, "gamma", None), nn.Parameter):
                part.gamma.fill_(0.5)
        model(torch.randn(4, 3, 224, 224))
    image = torch.randn(1, 3, 224, 224)
    report = export(model, image, path, dynamic_shapes=[{0: "batch"}], depthwise=depthwise)
    assert depthwise == "auto" or report.ops["DepthwiseConv"] >= 12
    assert_agrees(path, model.eval(), torch.randn(3, 3, 224, 224))


@pytest.mark.slow
def test_a_trained_timm_model_by_name(path, timm):
    name = "resnet18.a1_in1k"
    try:
        model = timm.create_model(name, pretrained=True).eval()
    except OSError:
        pytest.skip(f"needs timm/{name} from the Hugging Face hub")
    export_source(f"timm:{name}", path)
    assert_agrees(path, model, torch.randn(3, 3, 224, 224))
