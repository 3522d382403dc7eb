"""A timm model's preprocessing and labels, from its `pretrained_cfg`."""

import importlib
import math
from collections.abc import Mapping
from typing import Any

from ssmrt.export.errors import ExportError, first_line
from ssmrt.export.tasks.preprocessing import first_equal
from ssmrt.runtime.format.task import ImageInput


def import_timm() -> Any:
    try:
        importlib.import_module("timm.data")
        return importlib.import_module("timm")
    except (ImportError, RuntimeError) as error:
        raise ExportError(
            f"timm cannot be imported ({first_line(error)}); install it with `pip install timm`, "
            "beside a torchvision that matches your torch"
        ) from error


def timm_preprocessing(pretrained_cfg: Mapping[str, Any]) -> ImageInput | None:
    """None unless it gives what timm's own transform for evaluation does."""
    data = import_timm().data
    config = data.resolve_data_config(dict(pretrained_cfg))
    channels, height, width = config["input_size"]
    scaled = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    candidates = [
        ImageInput(
            resize=resize,
            crop=(height, width),
            interpolation=config["interpolation"],
            channels="L" if channels == 1 else "RGB",
            mean=tuple(config["mean"]),
            std=tuple(config["std"]),
        )
        for resize in (scaled[0], scaled)
    ]
    transform = data.create_transform(**config)
    return first_equal(candidates, lambda image: transform(image.convert(candidates[0].channels)))


def timm_labels(module: Any) -> list[str]:
    """As transformers names them."""
    data = import_timm().data
    if names := module.pretrained_cfg.get("label_names"):
        return list(map(str, names))
    if subset := data.infer_imagenet_subset(module):
        known = data.ImageNetInfo(subset)
        return [known.index_to_description(index) for index in range(known.num_classes())]
    return [f"LABEL_{index}" for index in range(module.num_classes)]
