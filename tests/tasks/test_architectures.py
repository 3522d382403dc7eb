"""More kinds of checkpoint, each against transformers or sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file

from ssmrt.export import ExportError, export_checkpoint
from ssmrt.runtime import Pipeline, Session
from tests.models import tiny_transformers
from tests.tasks import tiny
from tests.tasks.tiny import SMALL, TEXTS

pytestmark = pytest.mark.slow

WORDS = {**SMALL, "vocab_size": len(tiny.PIECES)}
CLASSES = tiny.labelled("a", "b", "c")
ENDS = {"pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 2}
SEQ2SEQ = {
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 16),
}
WHISPER = {**SEQ2SEQ, "max_source_positions": 50}
IDS = [[5, 9, 3, 8, 2, 7, 11], [4], [6, 6, 10]]


def exported(folder, **options):
    print(export_checkpoint(folder / "in", folder / "out", **options))
    return Pipeline(folder / "out", "cpu", 1)


def edit_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def close(actual, expected, tolerance=1e-4):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


def alone(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False)


@pytest.mark.parametrize(
    ("config", "batching"),
    [
        (T.RobertaConfig(**WORDS, **CLASSES, max_position_embeddings=66, pad_token_id=0), "packed"),
        (T.DistilBertConfig(**WORDS, **CLASSES, hidden_dim=32), "packed"),
        (T.DebertaV2Config(**WORDS, **CLASSES, relative_attention=True), "padded"),
        (T.ModernBertConfig(**WORDS, **CLASSES, pad_token_id=0, local_attention=8), "padded"),
        (T.ConvBertConfig(**WORDS, **CLASSES, embedding_size=16), "equal"),
        (T.LlamaConfig(**WORDS, **CLASSES, pad_token_id=None), "padded"),
        (T.BartConfig(**SEQ2SEQ, **ENDS, **CLASSES, vocab_size=len(tiny.PIECES)), "padded"),
        (T.T5Config(**WORDS, **ENDS, **CLASSES, d_kv=8, d_ff=32, num_decoder_layers=1), "padded"),
    ],
    ids=lambda value: getattr(value, "model_type", value),
)
def test_text_classifiers_in_a_batch_equal_the_pipeline(config, batching, tmp_path):
    names = ["input_ids", "attention_mask"]
    model_class = T.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    tiny.save(model_class, config, tmp_path / "in", tiny.tokenizer(model_input_names=names))
    pipeline, theirs = exported(tmp_path), T.pipeline("text-classification", str(tmp_path / "in"))
    assert pipeline.task.batching == batching
    for text, found in zip(TEXTS, pipeline.classify(TEXTS), strict=True):
        expected = theirs(text, top_k=None)
        assert [label for label, _ in found.top()] == [each["label"] for each in expected]
        close([score for _, score in found.top()], [each["score"] for each in expected])


def test_every_pooling_and_layer_of_sentence_transformers(tmp_path):
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    prompts = {"prompts": {"passage": "the: "}, "default_prompt_name": "passage"}
    model = tiny.embedder(tmp_path / "in", modes, dense=True, truncate_dim=10, **prompts)
    close(exported(tmp_path).embed([*TEXTS, tiny.LONG]), model.encode([*TEXTS, tiny.LONG]))


@pytest.mark.parametrize(
    ("model_class", "config"),
    [
        (T.MPNetModel, T.MPNetConfig(**WORDS)),
        (T.T5EncoderModel, T.T5Config(**WORDS, d_kv=8, d_ff=32)),
        (T.Qwen3ForCausalLM, T.Qwen3Config(**WORDS, num_key_value_heads=1, head_dim=8)),
    ],
    ids=["mpnet", "t5", "qwen3"],
)
def test_embedders_on_other_backbones(model_class, config, tmp_path):
    names = ["input_ids", "attention_mask"]
    tiny.save(model_class, config, tmp_path / "in/base", tiny.tokenizer(model_input_names=names))
    model = tiny.embedder(tmp_path / "in", "lasttoken")
    close(exported(tmp_path).embed(TEXTS), model.encode(TEXTS, batch_size=1))


@pytest.mark.parametrize("options", [{"dtype": "fp16"}, {"quantize": "int8"}], ids=str)
def test_a_narrow_embedder_is_packed_too(options, tmp_path):
    sizes = {**WORDS, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    model = tiny.save(T.BertModel, T.BertConfig(**sizes), tmp_path / "in", tiny.tokenizer())
    pipeline = exported(tmp_path, pooling="cls", **options)
    assert pipeline.task.batching == "packed"
    expected = torch.cat([model(torch.tensor([ids])).last_hidden_state[:, 0] for ids in IDS])
    error = np.linalg.norm(pipeline.embed(IDS) - expected.detach().numpy()) / expected.norm().item()
    assert error < 0.1


@pytest.mark.parametrize(
    "model_class", [T.BertModel, T.BertForMaskedLM, T.BertForQuestionAnswering]
)
def test_an_encoder_equals_transformers_at_padding_too(model_class, tmp_path):
    model = tiny.bert(model_class, tmp_path / "in")
    exported(tmp_path)
    feeds = tiny.tokenizer()(TEXTS, TEXTS[::-1], padding=True, truncation=True, return_tensors="pt")
    outputs = Session(tmp_path / "out").run({name: value.numpy() for name, value in feeds.items()})
    for name, expected in model(**feeds).items():
        close(outputs[name], expected)


def test_another_language_model_gives_logits_and_embeddings(tmp_path):
    config = T.GPT2Config(
        vocab_size=256, n_embd=16, n_layer=1, n_head=2, eos_token_id=0, bos_token_id=0
    )
    model = tiny.save(T.GPT2LMHeadModel, config, tmp_path / "in")
    pipeline, ids = exported(tmp_path), list("é cat".encode())
    close(pipeline.run("é cat")["logits"], alone(model, ids).logits)
    close(pipeline.embed(["é cat", "a"])[0], alone(model.transformer, ids)[0][0, -1])


@pytest.mark.parametrize(("name", "op"), [("mamba", "SelectiveScan"), ("bamba", "SSDScan")])
def test_a_backbone_gives_hidden_states(name, op, tmp_path):
    model = tiny_transformers.build(name).base_model
    model.save_pretrained(tmp_path / "in")
    assert op in export_checkpoint(tmp_path / "in", tmp_path / "out").ops
    pipeline = Pipeline(tmp_path / "out")
    hidden = [alone(model, ids).last_hidden_state for ids in IDS]
    close(pipeline.run(IDS[0])["last_hidden_state"], hidden[0])
    close(pipeline.embed(IDS), torch.cat([each.mean(1) for each in hidden]))
    assert pipeline.task.batching == "padded"


@pytest.mark.parametrize("name", ["jamba", "zamba2"])
def test_a_hybrid_classifier(name, tmp_path):
    config = tiny_transformers.build(name).config
    config.update(CLASSES)
    model_class = T.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    model = tiny.save(model_class, config, tmp_path / "in")
    for ids, found in zip(IDS, exported(tmp_path).classify(IDS), strict=True):
        close(found.scores, alone(model, ids).logits[0].softmax(-1))


def test_a_mamba_classifier_of_a_class_that_transformers_lacks(tmp_path):
    model = tiny_transformers.build("mamba2").base_model
    model.save_pretrained(tmp_path / "in")
    head, path = torch.randn(3, model.config.hidden_size), tmp_path / "in/model.safetensors"
    weights = {f"backbone.{name}": tensor for name, tensor in load_file(path).items()}
    save_file(weights | {"score.weight": head}, path)
    edit_config(tmp_path / "in", architectures=["Mamba2ForSequenceClassification"], **CLASSES)
    for ids, found in zip(IDS, exported(tmp_path).classify(IDS), strict=True):
        close(found.scores, (head @ alone(model, ids)[0][0, -1]).softmax(-1))
        assert found.label in "abc"


def test_a_mamba_ssm_classifier_needs_its_pooling(checkpoint, tmp_path):
    from ssmrt.models import load

    source, name = checkpoint("mamba2"), "classification_head.classification_head"
    weights, model = torch.load(source / "pytorch_model.bin"), load(source)
    head = torch.nn.Linear(model.config.d_model, 2)
    weights.pop("lm_head.weight", None)
    weights |= {f"{name}.{key}": value for key, value in head.state_dict().items()}
    (tmp_path / "in").mkdir()
    (tmp_path / "in/config.json").write_bytes((source / "config.json").read_bytes())
    torch.save(weights, tmp_path / "in/pytorch_model.bin")
    with pytest.raises(ExportError, match="--pooling"):
        exported(tmp_path)
    texts = ["def f(x):", "if"]
    for text, found in zip(texts, exported(tmp_path, pooling="mean").classify(texts), strict=True):
        logits = model(torch.tensor([list(text.encode())]))[0].double()
        hidden = torch.linalg.lstsq(model.embedding.double(), logits.T).solution.T
        close(found.scores, head(hidden.mean(0).float()).softmax(-1))


def test_a_classifiers_adapter_is_merged(tmp_path):
    import peft

    tiny.bert(T.BertModel, tmp_path / "base")
    base = T.BertForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    options = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    model = peft.get_peft_model(base, options).eval()
    model.save_pretrained(tmp_path / "in")
    expected = model(**tiny.tokenizer()(TEXTS[2], return_tensors="pt")).logits[0].softmax(-1)
    close(exported(tmp_path).classify(TEXTS[2]).scores, expected, 1e-6)


def test_a_trainers_file_is_read_by_name(tmp_path):
    model = tiny.bert(T.BertForSequenceClassification, tmp_path / "in")
    (tmp_path / "in/model.safetensors").write_bytes(b"another model's")
    weights = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": weights, "epoch": 1}, tmp_path / "in/last.ckpt")
    export_checkpoint(tmp_path / "in/last.ckpt", tmp_path / "out")
    (found,) = Pipeline(tmp_path / "out").classify(IDS[:1])
    close(found.scores, model(torch.tensor(IDS[:1])).logits[0].softmax(-1))


@pytest.mark.parametrize(
    ("config", "processor"),
    [
        (
            T.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **CLASSES),
            T.ConvNextImageProcessorPil(size={"shortest_edge": 40}),
        ),
        (
            T.SwinConfig(
                image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4, **CLASSES
            ),
            T.BitImageProcessorPil(
                size={"shortest_edge": 37}, crop_size={"height": 32, "width": 32}
            ),
        ),
    ],
    ids=["resnet", "swin"],
)
def test_image_classifiers_equal_the_pipeline(config, processor, tmp_path):
    model_class = T.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    model = tiny.save(model_class, config, tmp_path / "in", processor)
    images = [tiny.picture(), tiny.picture(201, 90)]
    expected = model(**processor(images, return_tensors="pt")).logits.softmax(-1)
    close([found.scores for found in exported(tmp_path).classify(images)], expected)


def test_an_image_encoder_gives_its_own_vector(tmp_path):
    processor = T.BitImageProcessorPil(
        size={"shortest_edge": 32}, crop_size={"height": 28, "width": 28}
    )
    config = T.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=56
    )
    model = tiny.save(T.Dinov2Model, config, tmp_path / "in", processor)
    expected = model(**processor(tiny.picture(), return_tensors="pt")).pooler_output[0]
    close(exported(tmp_path).embed(tiny.picture()), expected)


def test_an_image_model_without_a_processor_takes_tensors_of_any_size(tmp_path):
    config = T.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    model = tiny.save(T.ResNetForImageClassification, config, tmp_path / "in")
    assert "takes only tensors" in str(export_checkpoint(tmp_path / "in", tmp_path / "out"))
    pixels = torch.randn(3, 3, 33, 48)
    close(
        Session(tmp_path / "out").run({"pixel_values": pixels.numpy()})["logits"], model(pixels)[0]
    )


def test_speech_from_stacked_mel_frames_equals_the_pipeline(tmp_path):
    config = T.Wav2Vec2BertConfig(**SMALL, vocab_size=len(tiny.LETTERS), output_hidden_size=16)
    parts = T.SeamlessM4TFeatureExtractor(), tiny.letters(tmp_path / "in")
    tiny.save(T.Wav2Vec2BertForCTC, config, tmp_path / "in", *parts)
    clip = tiny.tones() + np.random.default_rng(0).normal(0, 0.01, 4800).astype(np.float32)
    expected = T.pipeline("automatic-speech-recognition", str(tmp_path / "in"))(clip)["text"]
    assert exported(tmp_path).transcribe(clip) == expected != ""


@pytest.mark.parametrize(
    ("config", "extractor"),
    [
        (T.HubertConfig(**tiny.SPEECH, **CLASSES), T.Wav2Vec2FeatureExtractor(sampling_rate=8000)),
        (
            T.ASTConfig(**SMALL, **CLASSES, max_length=48, num_mel_bins=32),
            T.ASTFeatureExtractor(max_length=48, num_mel_bins=32),
        ),
        (T.WhisperConfig(**WHISPER, **CLASSES), T.WhisperFeatureExtractor(chunk_length=1)),
    ],
    ids=["hubert", "ast", "whisper"],
)
def test_audio_classifiers_equal_the_pipeline(config, extractor, tmp_path):
    model_class = T.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING[type(config)]
    tiny.save(model_class, config, tmp_path / "in", extractor)
    pipeline, theirs = exported(tmp_path), T.pipeline("audio-classification", str(tmp_path / "in"))
    rate = extractor.sampling_rate
    for clip in (tiny.tones(rate), tiny.tones(rate, 1.2)):
        found, expected = pipeline.classify(tiny.wav_file(clip, rate)), theirs(clip)
        assert [label for label, _ in found.top()] == [each["label"] for each in expected]
        close([score for _, score in found.top()], [each["score"] for each in expected])


def test_an_encoder_decoder_takes_the_decoders_ids_too(tmp_path):
    ends = dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0
    )
    config = T.WhisperConfig(**WHISPER, **ends, vocab_size=64, begin_suppress_tokens=None)
    model = tiny.save(T.WhisperForConditionalGeneration, config, tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "out")
    feeds = {"input_features": torch.randn(1, 80, 100), "decoder_input_ids": torch.tensor(IDS[:1])}
    outputs = Session(tmp_path / "out").run({name: value.numpy() for name, value in feeds.items()})
    close(outputs["logits"], model(**feeds).logits)


def test_a_model_of_text_and_images_takes_both(tmp_path):
    config = T.CLIPConfig(text_config=WORDS, vision_config={**SMALL, "image_size": 64})
    model = tiny.save(T.CLIPModel, config, tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "out")
    ids = torch.tensor(IDS[:1])
    feeds = {"input_ids": ids, "attention_mask": ids**0, "pixel_values": torch.randn(3, 3, 64, 64)}
    outputs = Session(tmp_path / "out").run({name: value.numpy() for name, value in feeds.items()})
    close(outputs["logits_per_image"], model(**feeds).logits_per_image)
