"""PyTorch models built on ssmrt's ops, and the ways to load, create and save them."""

from ssmrt.models.block import Hidden
from ssmrt.models.checkpoint.location import locate
from ssmrt.models.checkpoint.settings import read_json
from ssmrt.models.config import ModelConfig
from ssmrt.models.creation import create, make_trainable
from ssmrt.models.depthwise_classifier import DepthwiseClassifier
from ssmrt.models.errors import CheckpointError
from ssmrt.models.language_model import LanguageModel
from ssmrt.models.loading import load
from ssmrt.models.saving import save
from ssmrt.models.states import Packing, StateSpec
from ssmrt.models.vision_mamba import VisionMamba

__all__ = [
    "CheckpointError",
    "DepthwiseClassifier",
    "Hidden",
    "LanguageModel",
    "ModelConfig",
    "Packing",
    "StateSpec",
    "VisionMamba",
    "create",
    "load",
    "locate",
    "make_trainable",
    "read_json",
    "save",
]
