"""The limits on JSON schemas, and that an expensive one hurts only its own request."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from ssmrt.runtime import Generator, InferenceError, InputError, Limits, Sampling
from ssmrt.runtime.engine.sampling import grammar, matcher_process
from ssmrt.runtime.engine.sampling.constraints import Constraint
from ssmrt.runtime.engine.sampling.matcher_pool import WorkerPool
from tests.server.harness import eventually

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the fork server")


@pytest.fixture(scope="module", params=[pytest.param("forks", marks=on_linux), "pool"])
def generator(exported, request):
    """Linux also runs the pool of workers that the other systems use."""
    with pytest.MonkeyPatch.context() as patch, Generator(exported("mamba2"), "cpu", 1) as opened:
        if request.param == "pool":
            patch.setattr(grammar, "_Host", WorkerPool)
        opened.check_schema({"const": 0})  # starts the host
        patch.undo()
        yield opened


def record(**fields):
    closed = {"required": [*fields], "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


def chain(links):
    definitions = {f"d{i}": record(a={"$ref": f"#/$defs/d{i + 1}"}) for i in range(links)}
    return {"$defs": definitions | {f"d{links}": {"const": 1}}, "$ref": "#/$defs/d0"}


def ambiguous(after_a_field):
    """Small, and it takes llguidance many seconds to find what may follow its first bracket."""
    array = {"type": "array", "items": {"$ref": "#/$defs/a"}, "minItems": 1}
    definitions = {"a": {"anyOf": [array | {"maxItems": most} for most in range(2, 600)]}}
    root = {"$ref": "#/$defs/a"}
    return {"$defs": definitions} | (
        record(a={"type": "boolean"}, b=root) if after_a_field else root
    )


def following(schema, **options):
    return Sampling(json_schema=schema, **{"temperature": 0, "max_tokens": 2000} | options)


def hosts():
    running = (p for p in psutil.Process().children() if p.status() != psutil.STATUS_ZOMBIE)
    return [p for p in running if "matcher_process" in " ".join(p.cmdline())]


def matchers():
    return [matcher for host in hosts() for matcher in host.children()]


@pytest.fixture
def pool():
    opened = WorkerPool(([bytes([byte]) for byte in range(256)] + [b""], 257, [256]))
    yield opened
    opened.stop()


def start(pool, schema):
    return grammar.Matcher(pool.start(str(Constraint.of_schema(schema)), "", 0), 257, pool, "it")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (chain(2000), "more than 128 \\$refs"),
        ({"enum": ["x" * 1000] * 1100}, "the limit is 1048576"),
        (record(a={"pattern": "a?" * 5000}), "pattern of 10000 characters"),
        ({"patternProperties": {"a?" * 5000: {}}}, "pattern of 10000 characters"),
        (ambiguous(after_a_field=False), "2 s of CPU time to compile"),
    ],
    ids=range(5),
)
def test_a_schema_past_a_limit_is_refused_before_it_is_queued(generator, schema, message):
    with pytest.raises(InputError, match=message):
        generator.submit("x = ", following(schema))


def test_a_schema_that_overflows_llguidances_stack_is_refused(generator):
    links = {f"d{i}": {"$anchor": f"d{i}", "items": {"$ref": f"#d{i + 1}"}} for i in range(15000)}
    schema = {"$defs": links | {"end": {"$anchor": "d15000"}}, "$ref": "#d0"}
    with pytest.raises(InputError, match="nests too deeply"):
        generator.submit("x = ", following(schema))
    assert generator.generate("x = ", following({"const": 1})).text == "1"


def test_schemas_as_large_as_real_ones_are_followed(generator):
    value = json.loads(generator.generate("x = ", following(chain(100))).text)
    for _ in range(100):
        value = value["a"]
    assert value == 1
    optional = record(**{f"field_{i}": {"const": i} for i in range(1000)}) | {"required": []}
    required = record(**{f"field_{i}": {"type": "string"} for i in range(5000)})
    tree = record(children={"type": "array", "items": {"$ref": "#"}})
    for schema in (optional, required, tree):
        assert generator.generate("x = ", following(schema, max_tokens=4)).text.startswith("{")


def test_others_finish_while_a_mask_is_slow_and_then_its_request_fails_alone(generator):
    slow = generator.submit("x = ", following(ambiguous(after_a_field=True)))
    text = ""
    while '"b"' not in text and not slow.done:
        text += next(slow).text
        assert generator.generate("y = ", following({"const": 1})).text == "1"
        if text.endswith("e"):  # of true or false, after which the slow mask is near
            break
    assert len(generator.generate("def ", Sampling(max_tokens=20)).token_ids) == 20
    assert not slow.done
    with pytest.raises(InputError, match="1 s of CPU time for one token"):
        slow.result()


@pytest.mark.parametrize("generator", [pytest.param("forks", marks=on_linux)], indirect=True)
def test_cancelling_ends_the_process_that_does_the_work(generator):
    cancelled = threading.Event()
    eventually(lambda: not matchers())
    with ThreadPoolExecutor(1) as pool:
        check = pool.submit(generator.check_schema, ambiguous(False), cancelled=cancelled)
        eventually(matchers)
        cancelled.set()
        with pytest.raises(InferenceError, match="cancelled"):
            check.result()
    with generator.submit(
        "x = ", following({"pattern": "^[ab]{9999}$", "type": "string"})
    ) as reply:
        next(reply)
        assert matchers()
    eventually(lambda: not matchers())


def test_the_reason_and_state_are_right_when_the_value_ends_at_max_tokens(generator):
    prompt, schema = "# Long enough to be cached.\nx = ", {"const": 123}
    for count, text, reason in ((2, "12", "length"), (3, "123", "stop"), (4, "123", "stop")):
        result = generator.generate(prompt, following(schema, max_tokens=count), keep_state=True)
        assert (result.text, result.finish_reason) == (text, reason)
        assert bytes(result.state.token_ids).decode() == prompt + text
    assert result.usage.cached_tokens == len(prompt)


def test_replies_that_follow_a_schema_survive_preemption(exported):
    sampling = following({"type": "string", "pattern": "^[a-z]{150}$"})
    with Generator(exported("hybrid"), "cpu", 1) as roomy:
        expected = [roomy.generate(prompt, sampling).text for prompt in "ab"]
        tensors = roomy.prefill("x" * 65).tensors
    page = sum(t.nbytes for name, t in tensors.items() if name.endswith((".key", ".value")))
    slot = sum(t.nbytes for t in tensors.values()) - page
    length = 64 * (2 * slot // page) - 10
    sampling = following({"type": "string", "pattern": f"^[a-z]{{{length}}}$"})
    limits = Limits(max_sequences=2, state_bytes=4 * slot)
    with Generator(exported("hybrid"), "cpu", 1, limits=limits) as tight:
        results = tight.generate(["a", "b"], sampling)
        assert tight.statistics().preemptions > 0
    assert [len(json.loads(result.text)) for result in results] == [length] * 2
    common = min(length, 150)
    assert [result.text[:common] for result in results] == [text[:common] for text in expected]


@on_linux
def test_a_host_that_was_killed_is_replaced_and_closing_ends_it(exported):
    before = set(hosts())
    with Generator(exported("mamba2"), "cpu", 1) as generator:
        generator.check_schema({"const": 1})
        [host] = set(hosts()) - before
        host.kill()
        eventually(lambda: host.status() == psutil.STATUS_ZOMBIE)
        assert generator.generate("x = ", following({"const": 1})).text == "1"
    assert set(hosts()) == before


def test_integers_that_a_float_cannot_hold_never_break_the_schema(generator):
    least = 2**53 + 1
    schema = {"type": "integer", "minimum": least, "maximum": least + 12}
    assert least <= int(generator.generate("x = ", following(schema)).text) <= least + 12
    any_int64 = record(enum={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1})
    assert generator.generate("x = ", following(any_int64, max_tokens=4)).text.startswith("{")
    with pytest.raises(InputError, match=r"enum has an integer beyond 2\^53"):
        generator.submit("x = ", following({"enum": [1, {"id": 1234567890123456789}]}))


def test_a_worker_is_reused_and_then_killed_when_its_reply_is_cancelled(pool, monkeypatch):
    monkeypatch.setattr(matcher_process, "COMPILE_SECONDS", 1000)
    before = set(hosts())
    with closing(start(pool, {"const": 1})) as matcher:
        matcher.receive()
        assert list(matcher.forced) == [ord("1")]
    eventually(lambda: pool._idle)
    [worker] = set(hosts()) - before
    with closing(start(pool, ambiguous(False))) as matcher:
        assert not grammar.wait_for_any([matcher], 0.2)
        assert set(hosts()) - before == {worker}
    eventually(lambda: not worker.is_running())


def test_a_worker_that_takes_too_much_memory_is_killed(pool, monkeypatch):
    monkeypatch.setattr(matcher_process, "COMPILE_SECONDS", 1000)
    monkeypatch.setattr(matcher_process, "MEMORY_BYTES", 1 << 20)
    with (
        closing(start(pool, ambiguous(False))) as matcher,
        pytest.raises(InputError, match="1 MiB"),
    ):
        matcher.receive()


def test_a_worker_that_cannot_start_is_not_blamed_on_the_schema(pool, monkeypatch):
    monkeypatch.setattr(matcher_process, "COMMAND", (sys.executable, "-c", "exit(3)"))
    message = "no process .* ended with status 3"
    with (
        closing(start(pool, {"const": 1})) as matcher,
        pytest.raises(InferenceError, match=message),
    ):
        matcher.receive()
