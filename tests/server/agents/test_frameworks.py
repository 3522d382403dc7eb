"""Agent frameworks with their default settings. `make clients` installs them and runs this."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.server.agents.scene import ANSWER, QUESTION

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent / "clients"
INSTALLED = Path(os.environ.get("SSMRT_TEST_CLIENTS", ROOT / "build" / "clients"))


def run(server, *command, **options):
    if not (INSTALLED / "node_modules").is_dir():
        pytest.skip("needs the frameworks; run `make clients`")
    environment = {
        "PATH": os.environ["PATH"],
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "none"),
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "ANTHROPIC_BASE_URL": server.url,
        # LiteLLM would otherwise fetch these two lists.
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LANGSMITH_TRACING": "false",
    }
    done = subprocess.run(
        [*command, server.url, QUESTION],
        env=environment,
        cwd=INSTALLED,
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def check(outcomes, count):
    assert len(outcomes) == count
    for way, outcome in outcomes.items():
        if way.endswith("typed"):
            assert outcome.keys() == {"city"}, way
        else:
            assert outcome == [["Oslo", "Rome"], ANSWER], way


@pytest.mark.parametrize("framework", ["langchain", "litellm", "pydantic_ai"])
def test_a_python_framework_runs_an_agent_on_each_api(server, framework):
    check(run(server, INSTALLED / "bin" / "python", SCRIPTS / "frameworks.py", framework), 9)


def test_the_vercel_ai_sdk_runs_an_agent_on_each_api(server):
    script = (SCRIPTS / "vercel.mjs").read_text()
    check(run(server, "node", "--input-type=module", "-", input=script), 12)
