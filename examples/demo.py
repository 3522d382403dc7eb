"""Exports the bundled checkpoint, serves it, and prints completions fetched over HTTP."""

import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[1]
# So small a model can finish a line, as an editor would. Left to go on, it repeats itself.
PROMPTS = [
    "def read_text(filename):\n    with open(",
    "def copy(source, target):\n    if not os.path.",
    "class Reader:\n    def __init__(self, path, mode, encoding, errors):\n        self.",
    "import os\nimport sys\n\nif __name__",
]


def start(*arguments: str, stdout: int | None = None) -> subprocess.Popen[str]:
    program = shutil.which("ssmrt", path=sysconfig.get_path("scripts")) or shutil.which("ssmrt")
    if program is None:
        sys.exit("the ssmrt command is not installed; run `make setup`")
    print(f"\n$ ssmrt {shlex.join(arguments)}", flush=True)
    return subprocess.Popen([program, *arguments], cwd=ROOT, stdout=stdout, text=True)


def main() -> None:
    if start("export", "examples/checkpoint", "-o", "out/demo").wait():
        sys.exit("the export failed")

    with start("serve", "out/demo", "--port", "0", stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            announcement = server.stdout.readline()  # "Serving demo at http://..."
            if not announcement:
                sys.exit("the server did not start")
            url = f"{announcement.split()[-1]}/v1/completions"
            request = {
                "model": "demo",
                "prompt": PROMPTS,
                "stop": "\n",
                "temperature": 0,
                "max_tokens": 60,
            }
            print(f"{announcement}\nPOST {url} {json.dumps(request)}", flush=True)
            response = httpx.post(url, json=request, timeout=60, trust_env=False)
            choices = response.raise_for_status().json()["choices"]
        finally:
            server.terminate()
    print("\nThe model wrote what follows each |")
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        print(f"\n{prompt}|{choice['text']}")
    print("\nFor the playground, run `ssmrt serve out/demo` and open its URL.")


if __name__ == "__main__":
    main()
