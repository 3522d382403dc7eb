"""Requests that get as far as the template and the grammars never cause a server error."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.chat.puppet import Puppet
from tests.runtime.chat.templates import own
from tests.server.agents.scene import serving_puppet

NAMES = st.sampled_from(["a", "b-c", "d e", "é", "<", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.just(10**30) | st.just(0.5) | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)
TYPES = st.sampled_from(["string", "integer", "boolean", "null", "array", "object"])


def schemas(inner):
    sensible = {
        "type": TYPES | st.lists(TYPES, max_size=2),
        "properties": st.dictionaries(NAMES, inner, max_size=2),
        "required": st.lists(NAMES, max_size=2),
        "additionalProperties": inner,
        "anyOf": st.lists(inner, max_size=2),
        "$ref": st.sampled_from(["#", "#/properties/a", "#/none"]),
        "pattern": st.sampled_from(["^a+$", "(", "a$|b", "\\", "/\n"]),
        **dict.fromkeys(("enum", "const", "maxLength", "minLength"), VALUES),
    }
    entry = st.one_of(*(st.tuples(st.just(k), v | v | VALUES) for k, v in sensible.items()))
    return st.lists(entry, max_size=3).map(dict)


SCHEMAS = st.recursive(
    st.booleans() | st.fixed_dictionaries({"type": TYPES}), schemas, max_leaves=4
)
FUNCTIONS = st.fixed_dictionaries(
    {"name": NAMES.filter(bool), "strict": st.booleans()},
    optional={
        "parameters": st.fixed_dictionaries(
            {"properties": st.dictionaries(NAMES, SCHEMAS, max_size=2)}
        )
        | schemas(SCHEMAS)
    },
)
CALLS = st.fixed_dictionaries(
    {
        "function": st.fixed_dictionaries(
            {"name": NAMES, "arguments": st.sampled_from(["", "{}", "[", '{"a": 1}'])}
        )
    }
)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "tool"]), "content": NAMES}
) | st.fixed_dictionaries(
    {"role": st.just("assistant")},
    optional={
        "content": NAMES,
        "reasoning_content": NAMES,
        "tool_calls": st.lists(CALLS, max_size=2),
    },
)
BODIES = st.fixed_dictionaries(
    {
        "messages": st.lists(MESSAGES, min_size=1, max_size=3),
        "tools": st.lists(
            st.fixed_dictionaries({"type": st.just("function"), "function": FUNCTIONS}),
            min_size=1,
            max_size=2,
        ),
        "tool_choice": st.sampled_from(["required", "required", "auto", "none"]),
        "max_tokens": st.sampled_from([0, 1, 60]),
        "seed": st.just(0),
    },
    optional={
        "continue_final_message": st.booleans(),
        "guided_regex": st.sampled_from(["a*", ""]),
        "thinking_token_budget": st.integers(0, 2),
        "state": st.just("a"),
        "save_state": st.sampled_from(["a", "b"]),
    },
)


@pytest.mark.parametrize("examples", [15, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["hermes", "qwen3.5", "lfm2"])
def test_odd_tools_and_histories_get_a_reply_or_a_refusal(tmp_path, form, examples):
    puppet = Puppet(tmp_path, {}, own(form, "optional"))
    with serving_puppet(tmp_path, puppet) as server:
        statuses = set()

        @settings(max_examples=examples)
        @given(BODIES)
        def check(body):
            server.post("/v1/states", json={"name": "a", "prompt": "a"})
            response = server.post("/v1/chat/completions", json=body)
            assert response.status_code in (200, 400), response.text
            statuses.add(response.status_code)

        check()
    assert 200 in statuses
