"""Tokenizing texts and grouping entities, against transformers."""

import itertools

import numpy as np
import pytest
import transformers as T

from ssmrt.runtime.format.task import Task, TextInput
from ssmrt.runtime.tasks.results import entities
from ssmrt.runtime.tasks.text import TextEncoder
from tests.tasks import tiny


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_pair_is_cut_where_transformers_cuts_it(side):
    theirs = tiny.tokenizer(truncation_side=side)
    spec = TextInput(max_tokens=20, truncate=True, truncation_side=side)
    ours = TextEncoder(spec, theirs.backend_tokenizer.to_str(), with_spans=False)
    texts = ["a b", "a b " * 70, "c d " * 200, "e f " * 200, "e f " * 300, "query " * 390]
    for pair in itertools.product(texts, repeat=2):
        expected = theirs(*pair, truncation=True, max_length=20)["input_ids"]
        assert ours.encode([pair])[0].values.tolist() == expected


def test_entities_of_any_tagging_scheme_get_the_pipelines_labels(tmp_path):
    labels = ("O", "B-PER", "I-PER", "E-PER", "S-PER", "L-LOC", "U-LOC", "MISC")
    model = tiny.bert(T.BertForTokenClassification, tmp_path, **tiny.labelled(*labels))
    theirs = T.pipeline("ner", model, tokenizer=tiny.tokenizer(), aggregation_strategy="simple")
    tags = np.random.default_rng(0).integers(len(labels), size=60)
    spans = [(index, index + 1) for index in range(len(tags))]
    tokens = [
        {"entity": labels[tag], "score": 1, "word": "a", "start": start, "end": end}
        for tag, (start, end) in zip(tags, spans, strict=True)
    ]
    expected = [(e["entity_group"], e["start"], e["end"]) for e in theirs.group_entities(tokens)]
    task = Task(
        kind="token_classification", input=TextInput(max_tokens=64), output="", labels=labels
    )
    found = entities(task, np.eye(len(labels))[tags], "a" * len(tags), spans)
    assert [(e.label, e.start, e.end) for e in found] == [e for e in expected if e[0] != "O"]
