"""Schemathesis on the server's own OpenAPI document."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.runtime.chat.templates import own
from tests.server.harness import serving
from tests.server.toy_models import write_scripted


@pytest.fixture(scope="module")
def api(toys, tmp_path_factory):
    healthy = write_scripted(
        tmp_path_factory.mktemp("schema") / "scripted",
        poison=b"",
        chat_template=own(reasoning="optional"),
    )
    with serving({"scripted": healthy, "running": toys["running"]}, max_tokens=64) as server:
        server.post("/v1/states", json={"name": "scripted", "prompt": "s"}).raise_for_status()
        yield schemathesis.openapi.from_url(f"{server.url}/openapi.json")


@pytest.mark.parametrize("examples", [8, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_no_request_gets_a_server_error(api, mode, examples):
    operations = [found.ok() for found in api.get_all_operations()]
    assert len(operations) > 25
    for operation in operations:
        takes_json = any(body.media_type == "application/json" for body in operation.body)
        if mode == schemathesis.GenerationMode.NEGATIVE and not takes_json:
            continue

        @settings(
            max_examples=examples, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
        )
        @given(operation.as_strategy(generation_mode=mode))
        def check(case):
            # Made-up names would all stop at 404.
            if case.method == "POST" and case.path_parameters:
                case.path_parameters["name"] = "running" if "infer" in case.path else "scripted"
            if isinstance(case.body, dict):
                for key in ("model", "state"):
                    if isinstance(case.body.get(key), str):
                        case.body[key] = "scripted"
            case.call_and_validate(checks=[not_a_server_error, response_schema_conformance])

        check()
