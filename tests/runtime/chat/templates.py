"""Small chat templates, one for each format of tool calls, and the real ones if at hand."""

import pytest

from tests.conftest import SHARED

HEADER = "<|im_start|>assistant\n"
END = "<|im_end|>"
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

_OBJECT = '{"name": "{{ c.name }}", "KEY": {{ c.arguments | tojson }}}'
_JSON = _OBJECT.replace("KEY", "arguments")
_EACH = "{% for c in m.tool_calls | map(attribute='function') %}"
_COMMA = "{{ ', ' if not loop.last }}{% endfor %}"
_PYTHON = (
    "{{ c.name }}({% for k, v in c.arguments.items() %}{{ k }}={{ v | tojson }}" + _COMMA + ")"
)
_CALLS = {
    "hermes": _EACH
    + "<tool_call>\n"
    + _JSON
    + "\n</tool_call>{{ '\n' if not loop.last }}{% endfor %}",
    "qwen3.5": _EACH + "<tool_call>\n<function={{ c.name }}>\n{% for k, v in c.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}"
    "\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}",
    "nemotron-nano-2": "<TOOLCALL>[" + _EACH + _JSON + _COMMA + "]</TOOLCALL>",
    "jamba": "<tool_calls>[\n" + _EACH + "    " + _JSON + _COMMA + "]</tool_calls>",
    "granite-3": "<|tool_call|>[" + _EACH + _JSON + _COMMA + "]",
    "mistral": _EACH + "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}{% endfor %}",
    "mistral-list": "[TOOL_CALLS] [" + _EACH + _JSON + _COMMA + "]",
    "lfm2": "<|tool_call_start|>[" + _EACH + _PYTHON + _COMMA + "]<|tool_call_end|>",
    "olmo-3": "<function_calls>"
    + _EACH
    + _PYTHON
    + "{{ '\n' if not loop.last }}{% endfor %}</function_calls>",
    "llama-3": "{{ raise_exception('one call') if m.tool_calls | length > 1 }}"
    + _EACH
    + _OBJECT.replace("KEY", "parameters")
    + "{% endfor %}",
}

REAL = {
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen-QwQ-32B": "hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "ibm-granite-granite-4.0": "hermes",
    "ibm-granite-granite-3.3-2B-Instruct": "granite-3",
    "Qwen3-Coder": "qwen3.5",
    "Qwen3.5-4B": "qwen3.5",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen3.5",
    "NVIDIA-Nemotron-Nano-v2": "nemotron-nano-2",
    "LFM2-8B-A1B": "lfm2",
    "LFM2.5-Instruct": "lfm2",
    "LFM2.5-8B-A1B": "lfm2",
    "meta-llama-Llama-3.1-8B-Instruct": "llama-3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama-3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-list",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
}
FORMAT_OF = {name: name for name in _CALLS} | REAL


def own(form="hermes", reasoning=None):
    """`reasoning` is "opened" if the prompt opens it, and "optional" if the model does.

    Like the real ones, it shows only the reasoning that follows the last question.
    """
    thought = (
        "{% if m.reasoning_content and loop.index > asked.at %}"
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    )
    opening = {
        None: "",
        "optional": "{{ '<think></think>' if enable_thinking is false }}",
        "opened": "{{ '<think></think>' if enable_thinking is false else '<think>\n' }}",
    }
    return (
        "{% set asked = namespace(at=0) %}{% for m in messages %}"
        "{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}{% endfor %}"
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        + (thought if reasoning else "")
        + "{{ m.content }}{% if m.tool_calls %}"
        + _CALLS[form]
        + "{% endif %}<|im_end|>\n{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}"
        + opening[reasoning]
        + "{% endif %}"
    )


def source(name):
    if name in _CALLS:
        return own(name)
    path = SHARED / "real" / "chat_templates" / f"{name}.jinja"
    if not path.is_file():
        pytest.skip(
            f"needs real/chat_templates/{path.name}; see SSMRT_TEST_DATA in docs/testing.md"
        )
    return path.read_text()
