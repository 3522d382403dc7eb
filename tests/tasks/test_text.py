"""Tokenizing texts and grouping entities, against transformers."""

import itertools

import pytest

from ssmrt.runtime.format.task import TextInput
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
