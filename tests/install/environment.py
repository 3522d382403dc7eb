"""A virtual environment outside the checkout, used as a stranger would use it."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import httpx

_OURS = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "SSMRT_", "CUDACXX", "CUDA_PATH")


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.create(folder / "venv")
        path = [each for each in os.get_exec_path() if Path(each) != Path(sys.prefix, "bin")]
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith(_OURS)}
        self.variables["PATH"] = os.pathsep.join([str(folder / "venv" / "bin"), *path])
        self.variables["SSMRT_CACHE"] = str(folder / "cache")

    def create(self, folder):
        venv.create(folder, with_pip=True, symlinks=True)

    def stop(self, server):
        server.terminate()

    def start(self, *command, **variables):
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=self.variables | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )

    def run(self, *command, status=0, **variables):
        with self.start(*command, **variables) as process:
            printed = process.communicate()[0]
        assert process.returncode == status, printed
        return printed

    def install(self, requirement, **variables):
        """Replaces ssmrt. pip's cache would hand one build's wheel to the next."""
        self.run("pip", "uninstall", "--yes", "ssmrt")
        self.run("pip", "install", "--no-cache-dir", "--no-compile", requirement, **variables)

    def doctor(self, **variables):
        return json.loads(self.run("ssmrt", "doctor", "--json", **variables).splitlines()[-1])

    def complete(self, model, prompt, tokens, *options, **variables):
        """Serves `model`, and returns the ids of its greedy reply."""
        command = ("ssmrt", "serve", model, "--port", "0", "--device", "cpu", "--threads", "1")
        with self.start(*command, *options, **variables) as server:
            try:
                while not (line := server.stdout.readline()).startswith("Serving"):
                    assert line, "the server did not start"
                    print(line, end="")
                request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0}
                with httpx.Client(base_url=line.split()[-1], timeout=60, trust_env=False) as client:
                    assert "<script>" in client.get("/").raise_for_status().text
                    reply = client.post(
                        "/v1/completions", json=request | {"return_token_ids": True}
                    )
            finally:
                self.stop(server)
        assert server.returncode == 0
        return reply.raise_for_status().json()["choices"][0]["token_ids"]

    def path_without(self, program):
        """PATH, with each folder that holds `program` swapped for links to the rest of it."""
        folders = []
        for index, folder in enumerate(map(Path, self.variables["PATH"].split(os.pathsep))):
            rest = self.folder / f"without-{program}-{index}"
            if (folder / program).exists() and not rest.exists():
                rest.mkdir()
                for entry in set(folder.iterdir()) - {folder / program}:
                    (rest / entry.name).symlink_to(entry)
            folders.append(str(rest if rest.exists() else folder))
        return os.pathsep.join(folders)
