"""Tiny random transformers checkpoints, saved as their libraries save them, and media files."""

import io
import json
import string
import wave

import numpy as np
import torch
import transformers as T
from PIL import Image

SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
PIECES = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", ":", "the", "cat", "query"),
    *string.ascii_lowercase,
    *(f"##{letter}" for letter in string.ascii_lowercase),
]
TEXTS = ["The cat.", "a", "Ann met the naïve cat in Oslo, twice.", "", "query the cat " * 9]
LONG = "the cat sat. " * 40
LETTERS = {token: i for i, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABCDEFG'"])}
SPEECH = {
    **SMALL,
    "num_hidden_layers": 1,
    "conv_dim": (8, 8),
    "conv_kernel": (10, 8),
    "conv_stride": (5, 8),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "vocab_size": len(LETTERS),
}


def labelled(*labels):
    return {"id2label": dict(enumerate(labels))}


def save(model_class, config, folder, *processors):
    """Every weight is moved off its initial value, so that no dropped bias goes unseen."""
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    for part in (model, *processors):
        part.save_pretrained(folder)
    return model


def tokenizer(**options):
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    return T.BertTokenizer(vocab=vocabulary, **{"model_max_length": 64, **options})


def bert(model_class, folder, **config):
    sizes = {**SMALL, "vocab_size": len(PIECES), "max_position_embeddings": 64}
    return save(model_class, T.BertConfig(**sizes, **config), folder, tokenizer())


def embedder(folder, pooling="mean", *, dense=False, max_seq_length=48, **options):
    """Written by sentence-transformers itself."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    if not (folder / "base").exists():
        bert(T.BertModel, folder / "base")
    layers = [
        modules.Transformer(str(folder / "base"), max_seq_length=max_seq_length),
        modules.Pooling(16, pooling),
    ]
    if dense:
        layers += [modules.Dense(layers[1].get_embedding_dimension(), 12), modules.LayerNorm(12)]
    model = SentenceTransformer(modules=[*layers, modules.Normalize()], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model


def vit(folder):
    config = T.ViTConfig(**SMALL, image_size=32, patch_size=8, **labelled("cat", "dog", "<b>"))
    processor = T.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return save(T.ViTForImageClassification, config, folder, processor)


def letters(folder):
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps(LETTERS))
    return T.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))


def wav2vec2(folder):
    processor = T.Wav2Vec2Processor(T.Wav2Vec2FeatureExtractor(), letters(folder))
    return save(T.Wav2Vec2ForCTC, T.Wav2Vec2Config(**SPEECH), folder, processor)


def picture(height=45, width=70, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def image_file(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def tones(rate=16000, seconds=0.3):
    time = np.arange(int(rate * seconds)) / rate
    sweep = np.sin(2 * np.pi * (200 * time + 2000 * time**2)) * np.sin(np.pi * time / seconds) ** 2
    return (np.round(sweep * 12000) / 32768).astype(np.float32)


def wav_file(samples, rate=16000, channels=1):
    with wave.open(stream := io.BytesIO(), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.repeat(samples * 32768, channels).astype("<i2").tobytes())
    return stream.getvalue()
