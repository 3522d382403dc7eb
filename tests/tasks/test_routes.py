"""The task routes, through real clients, against `Pipeline` on one input at a time."""

import base64
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings

from ssmrt.runtime import Pipeline
from tests.server.harness import serving
from tests.tasks import tiny
from tests.tasks.tiny import LONG, TEXTS

COLOURS = Path(__file__).parents[1] / "runtime/stored/0.2/colours.onnx"


@pytest.fixture(scope="module")
def folders(task_model, exported):
    return {"embedder": task_model("embedder").folder, "lm": exported("mamba2"), "colours": COLOURS}


@pytest.fixture(scope="module")
def server(folders):
    with serving(folders, max_image_pixels=10_000) as client:
        yield client


@pytest.fixture(scope="module")
def local(folders):
    return {name: Pipeline(folder, "cpu", 1) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def others(task_model):
    """A server of three more models, and a `Pipeline` of each."""
    folders = {name: task_model(name).folder for name in ("reranker", "tagger", "speech")}
    with serving(folders, max_audio_seconds=1) as client:
        yield client, {name: Pipeline(folder, "cpu", 1) for name, folder in folders.items()}


@pytest.fixture
def toy_cl100k(monkeypatch):
    """A small encoding under that name, for LangChain and the server alike."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"he", b"at", b" c", b" cat", b"The"]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    toy = tiktoken.Encoding(
        "cl100k_base", pat_str=r" ?\w+|\W", mergeable_ranks=ranks, special_tokens={}
    )
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", toy)


def post(server, route, **body):
    return server.post(route, json=body).raise_for_status().json()


def vectors(reply):
    return np.array([entry["embedding"] for entry in reply["data"]])


def solo(pipeline, texts):
    return np.stack([pipeline.embed(text) for text in texts])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def data_url(content):
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


def langchain(server, model, **options):
    return OpenAIEmbeddings(model=model, base_url=f"{server.url}/v1", api_key="none", **options)


@pytest.mark.parametrize("name", ["embedder", "lm"])
def test_openais_client_gets_embeddings(server, local, name):
    client, texts = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none"), TEXTS[:3] * 7
    for options in ({}, {"encoding_format": "float"}):
        reply = client.embeddings.create(model=name, input=texts, **options)
        assert [entry.index for entry in reply.data] == list(range(len(texts)))
        close([entry.embedding for entry in reply.data], solo(local[name], texts))
    reply = client.embeddings.create(model=name, input="a", dimensions=4)
    close(reply.data[0].embedding, local[name].embed("a", dimensions=4))
    assert reply.usage.total_tokens == {"embedder": 3, "lm": 1}[name]


def test_clients_share_runs_and_get_their_solo_results(server, local):
    requests = [
        [f"{'cat ' * (i * j % 40)}{'x' * i}" for j in range(1 + i % 5 * 9)] for i in range(24)
    ]
    before = server.metric("ssmrt_task_runs_total", model="embedder")
    with ThreadPoolExecutor(12) as pool:
        replies = list(
            pool.map(lambda texts: post(server, "/v1/embeddings", input=texts), requests)
        )
    for texts, reply in zip(requests, replies, strict=True):
        close(vectors(reply), solo(local["embedder"], texts))
    assert server.metric("ssmrt_task_runs_total", model="embedder") - before < 100


def test_langchain_works_unchanged(server, local, toy_cl100k):
    texts = [*TEXTS, LONG]
    close(langchain(server, "embedder").embed_documents(texts), solo(local["embedder"], texts))
    close(langchain(server, "lm").embed_query("The cat"), local["lm"].embed("The cat"))
    assert len(langchain(server, "embedder", embedding_ctx_length=3).embed_query("赋值 é é")) == 16


@pytest.mark.slow
def test_langchain_works_with_the_real_encoding(server, local, shared, monkeypatch):
    if not (shared / "real/tiktoken").is_dir():
        pytest.skip("needs real/tiktoken, a TIKTOKEN_CACHE_DIR that holds cl100k_base")
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(shared / "real/tiktoken"))
    monkeypatch.setattr(tiktoken.registry, "ENCODINGS", {})
    for name, texts in (("embedder", [*TEXTS, "赋值 😀"]), ("lm", [TEXTS[0], TEXTS[2]])):
        close(langchain(server, name).embed_documents(texts), solo(local[name], texts))


def test_token_ids_are_never_read_by_the_wrong_tokenizer(server, local, toy_cl100k):
    def embed(model, ids, **fields):
        return server.post("/v1/embeddings", json={"model": model, "input": ids, **fields})

    own = tiny.tokenizer()("the cat")["input_ids"]  # in the toy encoding, control characters
    assert "could be the model's or" in embed("embedder", own).json()["error"]["message"]
    close(
        vectors(embed("embedder", own, tokenizer="model").json()),
        solo(local["embedder"], ["the cat"]),
    )
    unmerged = list(b"The cat")
    close(vectors(embed("lm", [unmerged]).json()), solo(local["lm"], ["The cat"]))
    assert "neither" in embed("embedder", unmerged).json()["error"]["message"]
    stated = embed("embedder", unmerged, tokenizer="cl100k_base")
    close(vectors(stated.json()), solo(local["embedder"], ["The cat"]))


def test_without_the_encoding_only_ids_with_special_tokens_are_taken(server, local, monkeypatch):
    monkeypatch.setattr(tiktoken.registry, "ENCODINGS", {})
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    own = tiny.tokenizer()("the cat")["input_ids"]
    close(vectors(post(server, "/v1/embeddings", input=own)), solo(local["embedder"], ["the cat"]))
    refusal = server.post("/v1/embeddings", json={"input": own[1:-1]})
    assert refusal.status_code == 400 and "check_embedding_ctx_length" in refusal.text


@pytest.mark.parametrize(
    "name", ["embedder", "lm", pytest.param("reranker", marks=pytest.mark.slow)]
)
def test_rerank_gives_the_best_documents_first(server, local, name, request):
    if name not in local:
        server, local = request.getfixturevalue("others")
    documents = [*TEXTS[:3], LONG]
    scores = np.concatenate([local[name].rerank("cat", [each]) for each in documents])
    reply = post(server, "/v1/rerank", model=name, query="cat", documents=documents, top_n=3)
    best = np.argsort(-scores)[:3]
    assert [(r["index"], r["document"]["text"]) for r in reply["results"]] == [
        (index, documents[index]) for index in best
    ]
    close([r["relevance_score"] for r in reply["results"]], scores[best])


@pytest.mark.slow
def test_classify_takes_text(others):
    server, local = others
    assert "limit of 64" in server.post("/classify", json={"input": LONG, "model": "tagger"}).text
    reply = post(server, "/classify", model="reranker", input=TEXTS, use_activation=False)
    close(
        [e["probs"] for e in reply["data"]], [local["reranker"].run(t)["logits"][0] for t in TEXTS]
    )
    (entry,) = post(server, "/classify", model="tagger", input=TEXTS[2])["data"]
    expected = local["tagger"].find_entities(TEXTS[2])
    assert [(e["label"], e["text"]) for e in entry["entities"]] == [
        (e.label, e.text) for e in expected
    ]


def test_classify_takes_images(server, local):
    files = [tiny.image_file(tiny.picture(seed=seed)) for seed in range(3)]
    part = {"type": "image_url", "image_url": {"url": data_url(files[0])}}
    entries = post(server, "/classify", model="colours", input=list(map(data_url, files)))["data"]
    entries += post(
        server, "/classify", model="colours", messages=[{"role": "user", "content": [part]}]
    )["data"]
    for entry, file in zip(entries, [*files, files[0]], strict=True):
        found = local["colours"].classify(file)
        assert (entry["label"], entry["num_classes"]) == (found.label, 3)
        close(entry["probs"], found.scores)


@pytest.mark.slow
def test_openais_client_gets_a_transcription(others):
    server, local = others
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").audio.transcriptions
    file = ("a.wav", tiny.wav_file(tiny.tones(44100), 44100, channels=2))
    expected = local["speech"].transcribe(file[1])
    assert client.create(model="speech", file=file).text == expected
    assert client.create(model="speech", file=file, response_format="text") == expected
    with pytest.raises(openai.BadRequestError, match="prompt"):
        client.create(model="speech", file=file, prompt="names")
    with pytest.raises(openai.BadRequestError, match="over the limit of 1 seconds"):
        client.create(model="speech", file=("a.wav", tiny.wav_file(tiny.tones(seconds=2))))


def test_the_tasks_are_listed(server):
    cards = {card["model"]: card for card in server.get("/ssmrt/tasks").json()}
    assert (cards["colours"]["input"], cards["colours"]["labels"]) == (
        "image",
        ["red", "green", "blue"],
    )
    assert cards["embedder"]["routes"] == ["/v1/embeddings", "/v1/rerank"]


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/v1/embeddings", {"input": []}, 400, "empty"),
        ("/v1/embeddings", {}, 400, "either input or messages"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 413, "2048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 17}, 400, "from 1 to 16"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "x"}, 400, "it has document, query"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, 400, "normalize"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, 400, "no room"),
        ("/v1/embeddings", {"input": [999], "tokenizer": "model"}, 400, "vocabulary"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "embedder"),
        ("/v1/embeddings", {"input": "a", "model": "colours"}, 400, "call /classify"),
        ("/v1/embeddings", {"input": "", "model": "lm"}, 400, "empty"),
        ("/v1/embeddings", {"input": "a" * 9000, "model": "lm"}, 400, "limit of 8192"),
        ("/v1/embeddings", {"input": "a " * (1 << 21)}, 413, "4194304 bytes"),
        ("/v1/rerank", {"query": "a", "documents": []}, 400, "documents"),
        ("/classify", {"input": data_url(tiny.image_file(tiny.picture(101, 100)))}, 400, "pixels"),
        ("/classify", {"input": "cat.png", "model": "colours"}, 400, "no URL or path"),
        ("/classify", {"input": "data:;base64,*", "model": "colours"}, 400, "base64"),
        ("/classify", {"input": data_url(b"text"), "model": "colours"}, 400, "not an image"),
        ("/classify", {"input": [data_url(b"")] * 17, "model": "colours"}, 413, "16 files"),
        ("/v1/audio/transcriptions", {"file": "a.wav"}, 415, "multipart"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(server, route, body, status, cause):
    reply = server.post(route, json=body)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True), (
        reply.text
    )


def test_a_url_is_not_opened(server):
    before = server.metric("ssmrt_requests_total", route="/health")
    part = {"type": "image_url", "image_url": {"url": f"{server.url}/health"}}
    reply = server.post(
        "/classify", json={"model": "colours", "messages": [{"role": "user", "content": [part]}]}
    )
    assert reply.status_code == 400 and "no URL or path" in reply.text
    assert server.metric("ssmrt_requests_total", route="/health") == before
