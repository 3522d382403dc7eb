import pytest
import torch
import torch.nn.functional as F

from ssmrt.models import DepthwiseClassifier, VisionMamba
from tests.models import formulas
from tests.models.draws import randomise
from tests.models.stepping import relative_error


@torch.no_grad()
def test_depthwise_classifier_equals_transformers_convnext():
    from transformers import ConvNextConfig, ConvNextForImageClassification

    sizes = {"hidden_sizes": [8, 12], "depths": [1, 2], "num_stages": 2, "num_labels": 5}
    config = ConvNextConfig(**sizes, layer_scale_init_value=0.0, layer_norm_eps=1e-6)
    theirs = ConvNextForImageClassification(config).eval()
    ours = DepthwiseClassifier(classes=5, widths=(8, 12), depths=(1, 2))
    randomise(theirs.state_dict())
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        mine.copy_(other.view_as(mine))
    images = torch.randn(2, 3, 40, 27, generator=torch.Generator().manual_seed(0))
    assert relative_error(ours(images), theirs(images).logits) < 1e-5


@torch.no_grad()
def test_vision_mamba_follows_the_float64_formulas():
    model = VisionMamba(classes=5, image_size=12, patch_size=4, d_model=16, d_state=4, depth=2)
    randomise(model.state_dict())
    w = formulas.under(model.state_dict())
    images = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))

    patches = F.conv2d(images.double(), w["patch_embed.proj.weight"], w["patch_embed.proj.bias"], 4)
    before, after = patches.flatten(2).mT.split([4, 5], 1)
    h = torch.cat([before, w["cls_token"].expand(2, -1, -1), after], 1) + w["pos_embed"]
    for layer in ("layers.0.", "layers.1."):
        m = formulas.under(w, layer + "mixer.")
        x, z = formulas.linear(m, "in_proj", formulas.norm(w, layer + "norm", h)).chunk(2, -1)
        backward = formulas.mamba1_branch(m, x.flip(1), z.flip(1), "_b").flip(1)
        h = h + formulas.linear(m, "out_proj", (formulas.mamba1_branch(m, x, z) + backward) / 2)
    exact = formulas.linear(w, "head", formulas.norm(w, "norm_f", h)[:, 4])
    assert relative_error(model(images), exact) < 1e-5


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DepthwiseClassifier, {"widths": (8, 8), "depths": (1, 1), "filter_size": 4}),
        (VisionMamba, {"image_size": 16, "patch_size": 4, "d_model": 16, "depth": 1}),
    ],
)
def test_every_parameter_of_an_example_gets_a_gradient(kind, options):
    torch.manual_seed(0)
    model = kind(classes=3, **options)
    F.cross_entropy(model(torch.randn(2, 3, 16, 16)), torch.tensor([0, 2])).backward()
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == []
