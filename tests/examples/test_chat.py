"""The chat programs in C, C# and Node, against `Generator`. `make examples` runs them all."""

import os
import shutil
import subprocess
from pathlib import Path

import onnxruntime
import onnxruntime_genai
import pytest

from ssmrt.runtime import Chat, Generator, Sampling
from tests.conftest import ROOT

EXAMPLES = ROOT / "examples" / "chat"
GENAI = Path(onnxruntime_genai.__file__).parent
DOTNET = ROOT / "build" / "dotnet" / "lib" / "dotnet" / "dotnet"
ENVIRONMENT = os.environ | {
    "LD_LIBRARY_PATH": str(GENAI),
    "ORT_LIB_PATH": str(next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))),
    "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
    "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
}
LINES = ['Say "héllo" \\ wave\tnow 😀', "def read(self, ", "Why?"]
MAX_TOKENS = 24


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def build_c(folder):
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-L{GENAI}"]
    source, program = EXAMPLES / "c" / "chat.c", folder / "chat"
    subprocess.run(["cc", *flags, source, "-lonnxruntime-genai", "-o", program], check=True)
    return [program]


def build_csharp(folder):
    if not DOTNET.exists():
        pytest.skip("needs the .NET SDK; run `make examples`")
    project, built = shutil.copytree(EXAMPLES / "csharp", folder / "project"), folder / "built"
    flags = ["-warnaserror", "--disable-build-servers", "--source", folder]  # it needs no package
    subprocess.run([DOTNET, "build", project, *flags, "-o", built], check=True, env=ENVIRONMENT)
    return [DOTNET, built / "chat.dll"]


def build_node(_):
    if not (EXAMPLES / "node" / "node_modules").is_dir():
        pytest.skip("needs koffi; run `make examples`")
    return ["node", EXAMPLES / "node" / "chat.js"]


@pytest.fixture(scope="module", params=[build_c, *slow(build_csharp, build_node)])
def chat(request, tmp_path_factory):
    command = request.param(tmp_path_factory.mktemp("chat"))

    def run(folder, lines):
        text = "".join(line + "\r\n" for line in lines).encode()
        arguments = [*command, folder, str(MAX_TOKENS)]
        return subprocess.run(arguments, input=text, capture_output=True, env=ENVIRONMENT)

    return run


@pytest.mark.parametrize("kind", ["hybrid", "recurrent", *slow("SmolLM2")])
def test_the_replies_are_those_of_generator(chat, genai_export, kind):
    folder, messages = genai_export(kind), []
    with Generator(folder, "cpu", 1) as generator:
        for line in LINES:
            messages.append({"role": "user", "content": line})
            as_text = "".join(message["content"] for message in messages)
            prompt = Chat(messages) if generator.metadata.chat_template else as_text
            reply = generator.generate(prompt, Sampling(max_tokens=MAX_TOKENS, temperature=0))
            messages.append({"role": "assistant", "content": reply.text})
    done = chat(folder, LINES)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.decode() == "".join(reply["content"] + "\n" for reply in messages[1::2])


def test_a_missing_folder_is_an_error(chat, tmp_path):
    done = chat(tmp_path / "missing", ["Hello"])
    assert done.returncode == 2 and b"genai_config.json" in done.stderr
