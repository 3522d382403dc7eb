"""Runs the scene's agent in one framework, with its default settings, and prints what happened.

python frameworks.py FRAMEWORK URL QUESTION
"""

import json
import sys

from pydantic import BaseModel

FRAMEWORK, URL, QUESTION = sys.argv[1:]
cities = []


class Place(BaseModel):
    city: str


def get_weather(city: str) -> str:
    """The weather in a city."""
    cities.append(city)
    return f"sunny in {city}"


def langchain():
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    for name, model in {
        "chat": ChatOpenAI(model="m", base_url=f"{URL}/v1"),
        "responses": ChatOpenAI(model="m", base_url=f"{URL}/v1", use_responses_api=True),
        "messages": ChatAnthropic(model="m", base_url=URL),
    }.items():
        agent, asked = create_agent(model, [get_weather]), {"messages": [("user", QUESTION)]}
        yield name, agent.invoke(asked)["messages"][-1].text
        events = list(agent.stream(asked, stream_mode=["messages", "values"]))
        yield f"{name}, streamed", events[-1][1]["messages"][-1].text
        yield f"{name}, typed", model.with_structured_output(Place).invoke("Name a city")


def litellm():
    import litellm

    parameters = Place.model_json_schema()
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    for provider in ("openai", "hosted_vllm", "anthropic"):
        target = {"model": f"{provider}/m", "api_base": URL + "/v1" * (provider != "anthropic")}
        for stream in (False, True):
            messages = [{"role": "user", "content": QUESTION}]
            for _ in range(2):
                reply = litellm.completion(messages=messages, tools=tools, stream=stream, **target)
                reply = litellm.stream_chunk_builder(list(reply)) if stream else reply
                messages.append(message := reply.choices[0].message)
                assert message.reasoning_content
                for call in message.tool_calls or ():
                    result = get_weather(**json.loads(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            yield provider + ", streamed" * stream, message.content
        asked = [{"role": "user", "content": "Name a city"}]
        reply = litellm.completion(messages=asked, response_format=Place, **target)
        yield f"{provider}, typed", Place.model_validate_json(reply.choices[0].message.content)
        try:
            litellm.completion(messages=[{"role": "user", "content": "a" * 9000}], **target)
        except litellm.ContextWindowExceededError:
            continue
        raise AssertionError("a prompt past the context was accepted")


def pydantic_ai():
    from pydantic_ai import Agent

    async def ignore(_, events):
        async for _ in events:
            pass

    for name in ("openai", "openai-chat", "anthropic"):
        agent = Agent(f"{name}:m", instructions="Be brief.", tools=[get_weather])
        yield name, agent.run_sync(QUESTION).output
        yield f"{name}, streamed", agent.run_sync(QUESTION, event_stream_handler=ignore).output
        yield f"{name}, typed", Agent(f"{name}:m", output_type=Place).run_sync("Name a city").output


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"the tests reach only their own server, not {arguments[0]}")


sys.addaudithook(stay_on_loopback)
outcomes = {}
for way, answer in globals()[FRAMEWORK]():
    is_typed = isinstance(answer, Place)
    outcomes[way] = answer.model_dump() if is_typed else [sorted(cities), answer]
    cities.clear()
print(json.dumps(outcomes))
