"""Hub ids, through the hub's own client and a server that holds one small repository."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

from ssmrt.export.checkpoint.tokenizer import named_tokenizer
from ssmrt.models import load
from tests.export.checkpoint.test_tokenizer import save_word_level
from tests.models import tiny_mamba_ssm
from tests.models.test_checkpoint_files import IDS, refused, write_safetensors

MODEL = "owner/model"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        if f"/{MODEL}/" not in f"{path}/":
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        action, revision, *name = (path.partition(MODEL)[2] or "/revision/main")[1:].split("/", 2)
        commit = COMMITS.get(revision, revision)
        folder = self.server.root / commit
        if not folder.is_dir():
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        digests = {key: hashlib.sha1(data).hexdigest() for key, data in files.items()}
        if action == "resolve":
            headers = {"X-Repo-Commit": commit, "ETag": digests[name[0]]}
            return self.reply(200, files[name[0]], headers)
        tree = [
            {"type": "file", "path": k, "size": len(files[k]), "oid": digests[k]} for k in files
        ]
        info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
        return self.reply(200, json.dumps(tree if action == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Each revision has its weights in two formats, a tokenizer, and files that nobody reads."""
    from huggingface_hub import constants

    config, weights = tiny_mamba_ssm.build("mamba2")
    for scale, (revision, commit) in enumerate(COMMITS.items(), start=1):
        scaled = {name: value / scale for name, value in weights.items()}
        folder = tiny_mamba_ssm.write(tmp_path / commit, config, scaled)
        save_word_level(write_safetensors(folder, config, scaled), ["<unk>", revision])
        for unread in ("modeling.py", "trainer_state.json", "vocab.json"):
            (folder / unread).write_text("{}")
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.requests = tmp_path, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def cached():
    return {path.name for path in Path().glob("cache/*/snapshots/*/*")}


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_only_the_files_that_are_read_are_downloaded_and_they_suffice_offline(hub, monkeypatch):
    expected = load(COMMITS["main"])(IDS)
    assert torch.equal(load(MODEL)(IDS), expected)
    assert cached() == {"config.json", "model.safetensors"}
    named_tokenizer(MODEL, None)
    assert cached() - {"config.json", "model.safetensors"} == {
        "tokenizer.json",
        "tokenizer_config.json",
    }
    go_offline(monkeypatch)
    hub.requests.clear()
    assert torch.equal(load(MODEL)(IDS), expected)
    assert named_tokenizer(MODEL, None).runtime.encode("main") == [1]
    refused(MODEL, "could not be downloaded", revision="v1")
    assert hub.requests == []


def test_offline_the_format_that_is_cached_is_read(hub, monkeypatch):
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["config.json", "pytorch_model.bin"])
    go_offline(monkeypatch)
    assert torch.equal(load(MODEL)(IDS), load(COMMITS["main"])(IDS))


@pytest.mark.parametrize("revision", ["v1", COMMITS["v1"]])
def test_a_revision_selects_the_weights_and_the_tokenizer(hub, revision):
    assert torch.equal(load(MODEL, revision=revision)(IDS), load(COMMITS["v1"])(IDS))
    assert named_tokenizer(MODEL, revision).runtime.encode("v1") == [1]


def test_a_wrong_name_or_revision_is_named(hub):
    refused("owner/other", "neither a folder nor a model on the hub")
    refused("gpt2", "openai-community/gpt2")
    refused(MODEL, "no revision 'v2'", revision="v2")
    refused(COMMITS["main"], "only a hub id has a revision", revision="v1")


def test_a_mistyped_path_is_not_sent_to_the_hub(hub):
    Path("owner").mkdir()
    refused("mistyped", "no folder")
    refused(MODEL, "no folder 'model'", f"hf://{MODEL}")
    assert hub.requests == []
    assert load(f"hf://{MODEL}").config.family == "mamba_ssm"


def test_no_weights_are_downloaded_for_a_family_that_is_refused(hub):
    Path(COMMITS["main"], "config.json").write_text('{"model_type": "bert"}')
    refused(MODEL, "bert")
    assert cached() == {"config.json"}


def test_an_adapter_names_its_base_on_the_hub_with_a_revision(hub):
    from safetensors.torch import save_file

    module = "base_model.model.backbone.layers.0.mixer.in_proj"
    factors = {f"{module}.lora_A.weight": torch.ones(8, 32)}
    factors[f"{module}.lora_B.weight"] = torch.full((152, 8), 0.01)
    settings = {"peft_type": "LORA", "base_model_name_or_path": MODEL, "revision": "v1"}
    Path("adapter").mkdir()
    save_file(factors, "adapter/adapter_model.safetensors")
    Path("adapter/adapter_config.json").write_text(json.dumps(settings))
    beside = shutil.copytree("adapter", shutil.copytree(COMMITS["v1"], "both"), dirs_exist_ok=True)
    assert torch.equal(load("adapter")(IDS), load(beside)(IDS))
    assert not torch.equal(load("adapter")(IDS), load(COMMITS["v1"])(IDS))
