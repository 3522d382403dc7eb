"""Drafts, forced tokens and overlapped steps, across the changes of rules within a chat's reply."""

from dataclasses import replace

import pytest

from ssmrt.runtime import Chat
from ssmrt.runtime.engine import local
from ssmrt.runtime.engine.sequence import Sequence
from ssmrt.runtime.engine.speculation.speculator import Speculator
from ssmrt.runtime.engine.speculation.step_costs import StepCosts
from tests.runtime.chat import puppet
from tests.runtime.chat.puppet import CLOCK, WEATHER, Puppet
from tests.runtime.chat.test_chats import OBJECT, SCRIPT, STRICT, greedy, user
from tests.runtime.engine.drafting import draft_from
from tests.runtime.engine.toy_model import GpuLike

REQUESTS = [
    (Chat([user("Weather?")], tools=[STRICT, CLOCK]), greedy()),
    (
        Chat([user("Weather?")], tools=[STRICT, CLOCK], parallel_tool_calls=False),
        greedy(logprobs=0),
    ),
    (Chat([user("Misfit")], tools=[STRICT]), greedy()),
    (
        Chat([user("Unfinished")], tools=[WEATHER], tool_choice="required"),
        greedy(max_reasoning_tokens=20, max_tokens=90),
    ),
    (Chat([user("Think")]), greedy(max_reasoning_tokens=12, regex="ok", logprobs=0)),
    (Chat([user("Think")]), greedy(stop=". ")),
    (Chat([user("Quoting")]), greedy(json_schema=OBJECT)),
]


def without_ids(result):
    return replace(result.replies[0], tool_calls=[replace(c, id="") for c in result.tool_calls])


@pytest.mark.parametrize("markers", [{}, {"added": ()}], ids=["marker tokens", "markers as text"])
def test_chats_are_those_of_one_token_to_a_step(markers, tmp_path, monkeypatch):
    model, (chats, samplings) = Puppet(tmp_path, SCRIPT, **markers), zip(*REQUESTS, strict=True)
    with monkeypatch.context() as patch, model.open() as plain:
        patch.setattr(Sequence, "_may_skip", lambda *_: False)
        expected = plain.generate(chats, samplings)
        texts = [plain.encode(c) + r.token_ids for c, r in zip(chats, expected, strict=True)]
    draft_from(monkeypatch, texts, 256)
    monkeypatch.setattr(puppet, "_Runner", type("Runner", (GpuLike, puppet._Runner), {}))
    monkeypatch.setattr(local, "make_speculator", lambda *_: Speculator(7, StepCosts(0)))
    with model.open() as generator:
        results = [generator.generate(*request) for request in REQUESTS]
        statistics = generator.statistics()
        results += generator.generate(chats, samplings)
    assert [*map(without_ids, results)] == [*map(without_ids, expected)] * 2
    assert statistics.accepted_draft_tokens > 100 and statistics.steps < statistics.generated_tokens
