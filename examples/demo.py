"""Exports the bundled checkpoint, serves it, and prints a completion fetched over HTTP."""

import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[1]
PROMPT = "class Reader:\n    def __init__(self"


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
            request = {"model": "demo", "prompt": PROMPT, "max_tokens": 52, "temperature": 0}
            print(f"{announcement}\nPOST {url} {json.dumps(request)}", flush=True)
            response = httpx.post(url, json=request, timeout=60, trust_env=False)
            text = response.raise_for_status().json()["choices"][0]["text"]
        finally:
            server.terminate()
    print(f"\n{PROMPT}{text}\n\nFor the playground, run `ssmrt serve out/demo` and open its URL.")


if __name__ == "__main__":
    main()
