"""The Dockerfiles' steps, without a Docker engine. Each stage is a chroot into a bare Debian 12.

That stands in for every base image, with this machine's CUDA toolkit added for NVIDIA's.
SSMRT_TEST_DEBIAN names a folder that keeps it between runs.
"""

import json
import os
import shlex
import shutil
import string
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import pytest

pytestmark = pytest.mark.slow

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# How this machine reaches its package registries, and any compiler cache.
HOST_FILES = ("etc/resolv.conf", "etc/hosts", "usr/local/share/ca-certificates")
HOST_VARIABLES = ("PIP_CERT", "SSL_CERT_FILE", "CMAKE_", "http_proxy", "https_proxy")


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-aT", source, target], check=True)


@dataclass
class Stage:
    root: Path
    mounts: dict
    variables: dict = field(default_factory=lambda: {"PATH": PATH})
    user: str = "0"
    others: dict = field(default_factory=dict)

    def command(self, *arguments):
        """Its mounts are its own, and end with it."""
        steps = []
        for source, target in self.mounts.items():
            (self.root / target).mkdir(parents=True, exist_ok=True)
            steps.append(shlex.join(["mount", "--rbind", source, str(self.root / target)]))
        passed = {k: v for k, v in os.environ.items() if k.startswith(HOST_VARIABLES)}
        variables = [f"{name}={value}" for name, value in (passed | self.variables).items()]
        inside = ["chroot", f"--userspec={self.user}", str(self.root), "env", "-i", *variables]
        steps.append(shlex.join(["exec", *inside, *arguments]))
        return ["unshare", "--mount", "sh", "-ec", "\n".join(steps)]

    def run(self, *arguments):
        subprocess.run(self.command(*arguments), check=True)


def build(dockerfile, debian, folder, arguments):
    repository, stages = dockerfile.parents[1], {}
    for line in dockerfile.read_text().replace("\\\n", "").splitlines():
        instruction, _, rest = line.partition(" ")
        match instruction, rest.split():
            case "FROM", [image, *alias]:
                name = alias[-1] if alias else "final"
                stage = stages[name] = Stage(folder / name, {"/proc": "proc", "/dev": "dev"})
                copy(debian, stage.root)
                if image.startswith("nvidia/"):
                    stage.mounts[str(Path("/usr/local/cuda").resolve())] = "usr/local/cuda"
                    stage.variables["PATH"] += ":/usr/local/cuda/bin"
            case "RUN", _:
                stage.run("sh", "-c", rest)
            case "COPY", [".", target]:
                for rule in (repository / ".dockerignore").read_text().splitlines():
                    if rule.startswith("!"):
                        copy(repository / rule[1:], stage.root / target[1:] / rule[1:])
            case "COPY", [origin, source, target]:
                earlier = stages[origin.removeprefix("--from=")]
                (earlier.root / source[1:]).rename(stage.root / target[1:])
            case "ARG" | "ENV", assignments:
                for name, _, value in (each.partition("=") for each in assignments):
                    value = string.Template(value).substitute(stage.variables)
                    stage.variables[name] = arguments.get(name, value)
            case "USER", [user]:
                stage.user = user
            case "VOLUME" | "EXPOSE" | "HEALTHCHECK" | "ENTRYPOINT" | "CMD", _:
                stage.others[instruction] = rest
            case _:
                assert instruction in ("", "#"), line
    return stages["final"]


@pytest.fixture(scope="module")
def debian(tmp_path_factory):
    if os.geteuid() != 0 or shutil.which("debootstrap") is None:
        pytest.skip("needs root and debootstrap")
    root = Path(os.environ.get("SSMRT_TEST_DEBIAN") or tmp_path_factory.mktemp("debian"))
    if not (root / "bin").exists():
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True)
        for name in HOST_FILES:
            if Path("/", name).exists():
                copy(Path("/", name).resolve(), root / name)
    return root


# Only the CUDA image exports here, as the CPU's torch is not on PyPI.
@pytest.mark.parametrize(("kind", "arguments"), [("cpu", {"EXTRAS": "grpc,otel"}), ("cuda", {})])
def test_the_image_serves_a_model_as_its_own_user(
    debian, kind, arguments, checkpoint, exported, upstream, pytestconfig, tmp_path
):
    if kind == "cuda" and not Path("/usr/local/cuda/bin/nvcc").exists():
        pytest.skip("needs the CUDA toolkit in /usr/local/cuda")
    image = build(pytestconfig.rootpath / f"docker/Dockerfile.{kind}", debian, tmp_path, arguments)
    copy(exported("mamba2") if kind == "cpu" else checkpoint("mamba2"), image.root / "model")
    subprocess.run(["chmod", "-R", "a+rX", image.root / "model"], check=True)
    # A chroot has this machine's network, so the server is kept to loopback.
    image.variables |= {"SSMRT_MODELS": "/model", "SSMRT_HOST": "127.0.0.1", "SSMRT_PORT": "0"}
    image.variables |= {"SSMRT_GRPC_PORT": "0", "SSMRT_THREADS": "1"}
    command = json.loads(image.others["ENTRYPOINT"]) + json.loads(image.others["CMD"])
    with subprocess.Popen(image.command(*command), stdout=subprocess.PIPE, text=True) as server:
        try:
            url = httpx.URL(server.stdout.readline().split()[-1])
            prompt, reply = upstream
            body = {"prompt": prompt, "max_tokens": len(reply), "temperature": 0}
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                done = client.post("/v1/completions", json=body | {"return_token_ids": True})
                assert done.json()["choices"][0]["token_ids"] == reply
                assert "function markdown" in client.get("/").text
            image.variables["SSMRT_PORT"] = str(url.port)
            image.run("sh", "-c", image.others["HEALTHCHECK"].partition("CMD")[2])
        finally:
            server.terminate()
    assert server.returncode == 0 and image.user != "0"
