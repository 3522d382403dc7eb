"""The formats of tool calls. A chat template's is the first that reads back what it renders."""

from ssmrt.runtime.chat.formats.base import CallFormat
from ssmrt.runtime.chat.formats.json_calls import BareJsonCalls, JsonCalls, NamedJsonCalls
from ssmrt.runtime.chat.formats.python_calls import PythonCalls
from ssmrt.runtime.chat.formats.xml_calls import XmlCalls

FORMATS: dict[str, CallFormat] = {
    "qwen3.5": XmlCalls("<tool_call>", "</tool_call>", hint="<parameter="),
    "hermes": JsonCalls("<tool_call>", "</tool_call>", hint="<tool_call>"),
    "nemotron-nano-2": JsonCalls("<TOOLCALL>", "</TOOLCALL>", hint="<TOOLCALL>", is_list=True),
    "jamba": JsonCalls("<tool_calls>", "</tool_calls>", is_list=True),
    "granite-3": JsonCalls("<|tool_call|>", hint="<|tool_call|>", is_list=True),
    "mistral": NamedJsonCalls("[TOOL_CALLS]"),
    "mistral-list": JsonCalls("[TOOL_CALLS]", is_list=True, has_ids=True),
    "lfm2": PythonCalls("<|tool_call_start|>", "<|tool_call_end|>", hint="List of tools: "),
    "olmo-3": PythonCalls("<function_calls>", "</function_calls>", is_list=False),
    "llama-3": BareJsonCalls("<|python_tag|>", key="parameters"),
}
