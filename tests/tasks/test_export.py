"""Tiny checkpoints of each task, exported and run against transformers and its pipelines."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file
from starlette.testclient import TestClient

from ssmrt.export import ExportError, attach_task, export, export_checkpoint
from ssmrt.models import CheckpointError
from ssmrt.runtime import (
    AudioInput,
    Generator,
    ImageInput,
    InputError,
    ModelError,
    Pipeline,
    Session,
)
from ssmrt.runtime.tasks.results import similarities
from ssmrt.server import Catalog, create_app
from tests.tasks import tiny
from tests.tasks.tiny import LONG, TEXTS

STORED = Path(__file__).parents[1] / "runtime/stored/0.2"


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_embeddings_equal_those_of_sentence_transformers(task_model, device):
    made, texts = task_model("embedder"), [*TEXTS, LONG, LONG * 100]
    with Pipeline(made.folder, device, 1) as pipeline:
        assert pipeline.task.batching == "packed"
        close(pipeline.embed(texts), made.model.encode(texts))
        close(pipeline.embed(TEXTS[0], prompt_name="query"), made.model.encode_query(TEXTS[0]))
        shorter = made.model.encode(TEXTS, truncate_dim=5, normalize_embeddings=True)
        close(pipeline.embed(TEXTS, dimensions=5), shorter)
        close(
            pipeline.rerank("a", np.array(TEXTS)),
            made.model.encode(TEXTS) @ made.model.encode_query("a"),
        )


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_packed_graph_takes_the_usual_tensors(task_model, side):
    made = task_model("embedder")
    feeds = dict(tiny.tokenizer(padding_side=side)(TEXTS, padding=True, return_tensors="pt"))
    outputs = Session(made.folder).run({name: value.numpy() for name, value in feeds.items()})
    with torch.no_grad():
        expected = made.model(dict(feeds))
    close(outputs["sentence_embedding"], expected["sentence_embedding"])
    real = feeds["attention_mask"][..., None]
    close(outputs["last_hidden_state"], expected["token_embeddings"] * real)


@pytest.mark.slow
def test_a_reranker_equals_the_cross_encoder_and_the_pipeline(task_model):
    from sentence_transformers import CrossEncoder

    made, documents = task_model("reranker"), [*TEXTS[:3], LONG]
    pipeline = Pipeline(made.folder)
    for query in ("the cat", LONG):
        expected = CrossEncoder(str(made.source)).predict([(query, each) for each in documents])
        close(pipeline.rerank(query, documents), expected)
    (expected,) = T.pipeline("text-classification", str(made.source))(TEXTS[0])
    found = pipeline.classify(TEXTS[0])
    assert (found.label, found.score) == (expected["label"], pytest.approx(expected["score"]))


@pytest.mark.slow
def test_entities_equal_the_pipelines(task_model):
    made = task_model("tagger")
    theirs = T.pipeline("ner", str(made.source), aggregation_strategy="simple")
    found = Pipeline(made.folder).find_entities(TEXTS)
    assert sum(map(len, found)) > 5
    for text, entities in zip(TEXTS, found, strict=True):
        expected = theirs(text) if text else []
        assert [(e.label, e.start, e.end, e.text) for e in entities] == [
            (e["entity_group"], e["start"], e["end"], text[e["start"] : e["end"]]) for e in expected
        ]
        close([e.score for e in entities], [e["score"] for e in expected])


@pytest.mark.slow
def test_a_long_text_is_cut_only_on_request_unless_the_checkpoint_says_so(task_model):
    pipeline = Pipeline(task_model("tagger").folder)
    with pytest.raises(InputError, match="input 1 is over the model's limit of 64 tokens"):
        pipeline.find_entities(["a", LONG])
    kept = tiny.tokenizer()(LONG, truncation=True, return_offsets_mapping=True)["offset_mapping"]
    assert pipeline.find_entities(LONG, truncate=-1) == pipeline.find_entities(LONG[: kept[-2][1]])


@pytest.mark.slow
def test_an_image_gets_the_pipelines_labels(task_model, tmp_path):
    made = task_model("vit")
    tiny.picture().save(path := tmp_path / "a picture.jpg")
    expected = T.pipeline("image-classification", str(made.source))(str(path))
    found = Pipeline(made.folder).classify([path, path.read_bytes(), tiny.picture(seed=1)])
    for each in found[:2]:
        assert [label for label, _ in each.top()] == [e["label"] for e in expected]
        scores = [score for _, score in each.top()]
        np.testing.assert_allclose(scores, [e["score"] for e in expected], atol=2e-3)
    assert not np.allclose(found[0].scores, found[2].scores)


@pytest.mark.slow
def test_speech_gets_the_pipelines_text(task_model):
    made, clips = task_model("speech"), [tiny.tones(), tiny.tones(seconds=0.71), tiny.tones()[::-1]]
    theirs = T.pipeline("automatic-speech-recognition", str(made.source))
    expected = [theirs(clip.copy())["text"] for clip in clips]
    assert len(set(expected[0])) > 2
    pipeline = Pipeline(made.folder)
    assert pipeline.transcribe([tiny.wav_file(clip) for clip in clips]) == expected
    with pytest.raises(InputError, match="call transcribe"):
        pipeline.embed(clips[0])
    with pytest.raises(InputError, match="is 20, but the model needs length >="):
        pipeline.transcribe(clips[0][:20])


def test_a_language_model_gives_the_heads_input_at_the_last_token(exported):
    folder, texts = exported("mamba2"), ["def f(x):", "a", "import os\n" * 9]
    weights = torch.load(Path(__file__).parents[1] / "checkpoints/mamba2/pytorch_model.bin")
    head = weights["backbone.embedding.weight"].double().numpy()
    with Generator(folder, "portable") as generator:
        logits = np.stack([generator.logits(text)[-1] for text in texts])
    hidden = np.linalg.lstsq(head, logits.T, rcond=None)[0].T
    with Pipeline(folder, "cpu") as pipeline:
        expected = hidden / np.linalg.norm(hidden, axis=1, keepdims=True)
        np.testing.assert_allclose(pipeline.embed(texts), expected, atol=1e-4)


def _edit(name, **values):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))

    return edit


def _without_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["encoder.layer.1.output.dense.bias"]
    save_file(weights, folder / "model.safetensors")


def _with_own_module(folder):
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(
        json.dumps([*modules, {"type": "my.Normalize", "path": ""}])
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (_edit("config.json", model_type="mine"), "model_type"),
        (_edit("config.json", architectures=["JinaBertModel"]), "architectures"),
        (_edit("config.json", auto_map={"AutoModel": "code.MyBert"}), "auto_map.AutoModel"),
        (_edit("config.json", quantization_config={"bits": 4}), "quantization_config"),
        (_edit("config.json", intermediate_size=8), "another shape"),
        (_edit("1_Pooling/config.json", pooling_mode="median"), "pooling_mode"),
        (_edit("1_Pooling/config.json", include_prompt=False), "include_prompt"),
        (_edit("sentence_bert_config.json", query_length=8), "query_length"),
        (_edit("config_sentence_transformers.json", similarity_fn_name="maxsim"), "similarity_fn"),
        (_without_a_weight, "layer.1.output.dense.bias"),
        (_with_own_module, "my.Normalize"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(task_model, tmp_path, damage, cause):
    damage(source := shutil.copytree(task_model("embedder").source, tmp_path / "in"))
    with pytest.raises((CheckpointError, ExportError), match=cause):
        export_checkpoint(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["cosine", "dot", "euclidean", "manhattan"])
def test_each_similarity_equals_that_of_sentence_transformers(name):
    from sentence_transformers import SimilarityFunction

    vectors = np.random.default_rng(0).standard_normal((5, 7), np.float32)
    expected = SimilarityFunction.to_similarity_fn(name)(vectors[:1], vectors[1:])[0]
    close(similarities(vectors, name), expected)


@pytest.mark.slow
def test_an_embedder_ranks_by_the_similarity_that_it_states(tmp_path):
    model = tiny.embedder(tmp_path / "in", similarity_fn_name="manhattan")
    export_checkpoint(tmp_path / "in", tmp_path / "out")
    expected = model.similarity(model.encode("a cat"), model.encode(TEXTS))[0]
    close(Pipeline(tmp_path / "out").rerank("a cat", TEXTS), expected)
    with TestClient(
        create_app(Catalog.load({"m": tmp_path / "out"})), "http://localhost"
    ) as client:
        reply = client.post("/v1/rerank", json={"query": "a cat", "documents": TEXTS}).json()
    close([each["relevance_score"] for each in reply["results"]], sorted(expected, reverse=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_class", "options", "limit"),
    [
        (T.Qwen3Model, {"num_key_value_heads": 1, "head_dim": 8}, 60),
        (T.DebertaV2Model, {"relative_attention": True, "position_biased_input": False}, 60),
        (T.BertModel, {}, 40),
    ],
)
def test_max_seq_length_holds_unless_a_table_of_positions_ends_first(
    tmp_path, model_class, options, limit
):
    from sentence_transformers import SentenceTransformer

    sizes = {**tiny.SMALL, "vocab_size": len(tiny.PIECES), "max_position_embeddings": 40}
    config, source = model_class.config_class(**sizes, **options), tmp_path / "in"
    tiny.save(model_class, config, source / "base", tiny.tokenizer())
    tiny.embedder(source)
    _edit("sentence_bert_config.json", max_seq_length=60)(source)
    export_checkpoint(source, tmp_path / "out")
    theirs = SentenceTransformer(str(source), device="cpu")
    assert theirs.max_seq_length == 60
    theirs.max_seq_length = limit
    close(Pipeline(tmp_path / "out").embed([LONG, "a"]), theirs.encode([LONG, "a"]))


class Bag(torch.nn.Module):
    """Averages its tokens. With `leaks`, padding counts too."""

    def __init__(self, leaks):
        super().__init__()
        self.table, self.leaks = torch.nn.Embedding(256, 2), leaks

    def forward(self, ids, attention_mask):
        total = (self.table(ids) * attention_mask[..., None]).sum(1)
        return total / (ids.shape[1] if self.leaks else attention_mask.sum(1, True).clamp(min=1))


@pytest.mark.parametrize(("leaks", "batching"), [(False, "padded"), (True, "equal")])
def test_a_modules_texts_share_a_run_only_if_padding_changes_nothing(tmp_path, leaks, batching):
    model, ids, path = Bag(leaks), torch.arange(6).view(2, 3), tmp_path / "bag.onnx"
    export(model, (ids, ids**0), path, dynamic_shapes=[{0: "batch", 1: "length"}] * 2)
    with pytest.raises(ModelError, match="attach_task"):
        Pipeline(path)
    before = path.read_bytes()
    for wrong, cause in [
        ({"tokenizer": "bytes", "labels": ["a", "b", "c"]}, "3 labels"),
        ({"preprocessing": ImageInput(resize=(8, 8))}, "4 axes"),
        ({"preprocessing": AudioInput(sample_rate=8000)}, "does not fit"),
    ]:
        with pytest.raises(ExportError, match=cause):
            attach_task(path, **wrong)
    assert path.read_bytes() == before
    assert attach_task(path, tokenizer="bytes", labels=["no", "yes"]).batching == batching
    onnx.checker.check_model(path)
    for text, found in zip(["é", "abc"], Pipeline(path).classify(["é", "abc"]), strict=True):
        close(found.scores, model.table.weight[list(text.encode())].mean(0).softmax(0).detach())


def test_the_first_stored_tasks_still_run():
    """words.onnx counts each byte's remainders by 3. colours.onnx averages each channel."""
    close(Pipeline(STORED / "words.onnx").embed(["abcd", "a"]), [[1, 2, 1], [0, 1, 0]])
    found = Pipeline(STORED / "colours.onnx").classify(np.full((5, 9, 3), (0, 255, 0), np.uint8))
    assert found.top() == [("green", 1), ("red", -1), ("blue", -1)]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"embedding"', b'"embeddong"', "damaged"),
        (b'"version": 1', b'"version": 2', "version 2"),
        (b'"<0x61>":97', b'"<0x61>":98', "checksum"),
    ],
)
def test_a_damaged_or_newer_task_is_refused(tmp_path, old, new, cause):
    head, _, tail = (STORED / "words.onnx").read_bytes().partition(b"ssmrt.task")
    (tmp_path / "m.onnx").write_bytes(head + b"ssmrt.task" + tail.replace(old, new, 1))
    with pytest.raises(ModelError, match=cause):
        Pipeline(tmp_path / "m.onnx")
