"""The bundled checkpoint is what its README says."""

import inspect
import math
import shutil
from pathlib import Path

import torch
import torch.nn.functional as F

from ssmrt.models import load
from ssmrt.models.config import Mamba3Config

FOLDER = Path(__file__).parents[2] / "examples" / "checkpoint"


def test_it_is_a_small_mamba3_hybrid():
    blocks = load(FOLDER).config.blocks
    assert [isinstance(block.mamba, Mamba3Config) for block in blocks] == [1, 1, 0, 1, 1]
    assert blocks[2].attention
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 8e6


def test_it_predicts_a_held_out_file():
    """With room to spare, as this Python's shutil.py may not be the one that was scored."""
    ids = torch.tensor(list(inspect.getsource(shutil).encode()[: 8 * 2048])).view(8, -1)
    nats = F.cross_entropy(load(FOLDER)(ids[:, :-1])[:, 1024:].mT, ids[:, 1025:])
    assert nats / math.log(2) < 1.5
