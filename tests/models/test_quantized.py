"""Quantised checkpoints that compressed-tensors wrote, against its own dequantised weights."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from ssmrt.models import CheckpointError, load
from tests.models import tiny_transformers
from tests.models.draws import token_ids
from tests.models.stepping import relative_error
from tests.models.test_families import edit_config

IDS = token_ids(1, 12)
FP8, INT4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "int"}
FP4 = {"num_bits": 4, "type": "float"}
SCHEMES = {
    "fp8": ("float-quantized", FP8 | {"strategy": "tensor"}),
    "fp8 by row": ("float-quantized", FP8 | {"strategy": "channel"}),
    "fp8 in uneven blocks": (
        "float-quantized",
        FP8 | {"strategy": "block", "block_structure": [24, 16]},
    ),
    "int8": ("pack-quantized", {"num_bits": 8, "type": "int", "strategy": "channel"}),
    "int4": ("pack-quantized", INT4 | {"strategy": "group", "group_size": 16}),
    "int4 with zero points": (
        "pack-quantized",
        INT4 | {"strategy": "group", "group_size": 16, "symmetric": False},
    ),
    "nvfp4": (
        "nvfp4-pack-quantized",
        FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "float8_e4m3fn"},
    ),
    "mxfp4": (
        "mxfp4-pack-quantized",
        FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "uint8"},
    ),
}


def save_compressed(folder, form, weights, targets=("Linear",)):
    """Quantises a Llama with random scales. Returns the logits of its dequantised weights."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    exact, model = (tiny_transformers.build("llama", intermediate_size=64) for _ in range(2))
    groups = {"all": {"targets": list(targets), "weights": weights}}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    torch.manual_seed(0)
    for name, layer in model.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        args, shape = layer.quantization_scheme.weights, layer.weight_scale.shape
        largest = 448 if weights.items() >= FP8.items() else 2 ** (args.num_bits - 1)
        layer.weight_scale.data = 2.0 ** torch.randint(-1, 2, shape) / 2 ** largest.bit_length()
        overall = getattr(layer, "weight_global_scale", None)
        if overall is not None:
            overall.data.fill_(4)
            layer.weight_scale.data *= 4
        zero = getattr(layer, "weight_zero_point", None)
        if not args.symmetric:
            zero.data.random_(-2, 3)
        rounded = fake_quantize(layer.weight, layer.weight_scale, zero, args, global_scale=overall)
        exact.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=form)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return tiny_transformers.reference_logits(exact, IDS)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_compressed_checkpoint_equals_its_dequantised_model(scheme, tmp_path):
    expected = save_compressed(tmp_path, *SCHEMES[scheme])
    stored = load_file(tmp_path / "model.safetensors")
    assert "model.layers.0.mlp.up_proj.weight_scale" in stored
    assert relative_error(load(tmp_path)(IDS), expected) < 1e-5


def test_a_quantised_embedding_is_read_too(tmp_path):
    expected = save_compressed(tmp_path, *SCHEMES["int8"], targets=["Linear", "Embedding"])
    assert "model.embed_tokens.weight_scale" in load_file(tmp_path / "model.safetensors")
    assert relative_error(load(tmp_path)(IDS), expected) < 1e-5


def test_groups_in_the_order_of_gptq_follow_their_index(tmp_path):
    expected = save_compressed(tmp_path, *SCHEMES["int4"])
    stored = load_file(tmp_path / "model.safetensors")
    name = "model.layers.0.mlp.down_proj.weight"
    stored[f"{name}_scale"] = stored[f"{name}_scale"].flip(1).contiguous()
    stored[f"{name}_g_idx"] = (3 - torch.arange(64) // 16).int()
    save_file(stored, tmp_path / "model.safetensors")
    assert relative_error(load(tmp_path)(IDS), expected) < 1e-5


@pytest.mark.parametrize("own_file", [True, False])
def test_modelopts_fp8_equals_its_dequantised_model(own_file, tmp_path):
    model = tiny_transformers.save("lfm2", tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            scale = layer.weight.abs().max() / 448
            values = (layer.weight / scale).to(torch.float8_e4m3fn)
            stored |= {f"{name}.weight": values, f"{name}.weight_scale": scale}
            stored[f"{name}.input_scale"] = torch.tensor(0.01)
            layer.weight.copy_(values.float() * scale)
    save_file(stored, tmp_path / "model.safetensors")
    if own_file:
        config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        edit_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    expected = tiny_transformers.reference_logits(model, IDS)
    assert relative_error(load(tmp_path)(IDS), expected) < 1e-5


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "transform_config": {"config_groups": {"R1": {"type": "hadamard"}}},
            },
            "transform_config",
        ),
    ],
)
def test_another_layout_is_refused_by_name(config, named, tmp_path):
    tiny_transformers.save("llama", tmp_path)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(CheckpointError, match=named):
        load(tmp_path)


def test_scales_that_do_not_fit_the_config_are_refused(tmp_path):
    save_compressed(tmp_path, *SCHEMES["int4"])
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["weights"]["group_size"] = 8
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(CheckpointError, match="do not fit each other or the config"):
        load(tmp_path)
