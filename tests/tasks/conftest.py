import functools
from dataclasses import dataclass
from pathlib import Path

import pytest
import transformers as T

from ssmrt.export import Report, export_checkpoint
from tests.tasks import tiny

_BUILDERS = {
    "embedder": lambda folder: tiny.embedder(folder, prompts={"query": "query: "}),
    "reranker": lambda folder: tiny.bert(
        T.BertForSequenceClassification,
        folder,
        num_labels=1,
        sbert_ce_default_activation_function="torch.nn.modules.linear.Identity",
    ),
    "tagger": lambda folder: tiny.bert(
        T.BertForTokenClassification, folder, **tiny.labelled("O", "B-PER", "I-PER", "I-LOC")
    ),
    "vit": tiny.vit,
    "speech": tiny.wav2vec2,
}


@dataclass(frozen=True)
class Exported:
    model: object
    source: Path
    folder: Path
    report: Report


@pytest.fixture(scope="session")
def task_model(tmp_path_factory):
    """A tiny checkpoint and its export, each made once. Tests must not change them."""

    @functools.cache
    def make(name):
        source, folder = (tmp_path_factory.mktemp(name) / part for part in ("source", name))
        model = _BUILDERS[name](source)
        return Exported(model, source, folder, export_checkpoint(source, folder))

    return make
