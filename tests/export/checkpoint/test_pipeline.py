"""What export does with 16-bit types, faulty graphs and interruptions."""

import errno
import resource
import shutil
from math import inf

import numpy as np
import pytest
import torch

from ssmrt.export import ExportError, export_checkpoint
from ssmrt.export.checkpoint import check, pipeline, subgraphs
from ssmrt.models import load
from ssmrt.runtime import Generator, ModelError
from tests.export.checkpoint.test_trained import error
from tests.models import tiny_mamba_ssm, tiny_transformers


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


@pytest.fixture
def one_layer(checkpoint, tmp_path):
    """Writes the first layer of the trained Mamba-2, after `change(weights)`."""

    def write(change=lambda weights: None):
        stored = torch.load(checkpoint("mamba2") / "pytorch_model.bin", weights_only=True)
        weights = {k: v for k, v in stored.items() if ".layers." not in k or ".layers.0." in k}
        change(weights)
        mixer = {"layer": "Mamba2", "d_state": 64, "headdim": 32}
        config = {"d_model": 128, "n_layer": 1, "vocab_size": 256, "ssm_cfg": mixer}
        return tiny_mamba_ssm.write(tmp_path / "in", config, weights)

    return write


@pytest.fixture
def earlier(exported, tmp_path):
    """A folder with an export that must still be there, unchanged, after the test."""
    folder = shutil.copytree(exported("mamba2"), tmp_path / "out")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


def test_bf16_is_checked_block_by_block_and_runs_only_compiled_on_the_cpu(tmp_path, monkeypatch):
    model = tiny_transformers.save("jamba", tmp_path / "in")
    monkeypatch.setattr(subgraphs, "SUBGRAPH_BYTES", 20_000)
    report = export_checkpoint(tmp_path / "in", tmp_path / "out", "bf16")
    assert report.error < 1e-5
    assert "block by block" in report.checked[0]
    assert set(contents(tmp_path / "out")) == {"model.onnx", "model.onnx.data"}
    assert sum(1 for _ in subgraphs.fp32_subgraphs(tmp_path / "out" / "model.onnx")) > 2
    with pytest.raises(ModelError, match="fp32"):
        Generator(tmp_path / "out", device="cpu:nodes")
    with Generator(tmp_path / "out", device="cpu") as generator:
        actual = generator.logits(ids := list(range(20)))
    expected = tiny_transformers.reference_logits(model, torch.tensor([ids]))[0].numpy()
    # A token whose experts nearly tie may get others, so the typical token is what counts.
    assert np.median(list(map(error, actual, expected))) < 5e-2


def test_fp16_also_runs_as_it_is_even_if_too_small_for_a_side_file(tmp_path):
    from transformers import MambaConfig, MambaForCausalLM

    torch.manual_seed(0)
    config = MambaConfig(vocab_size=16, hidden_size=4, state_size=2, num_hidden_layers=1)
    MambaForCausalLM(config).save_pretrained(tmp_path / "in")
    report = export_checkpoint(tmp_path / "in", tmp_path / "out", "fp16")
    assert set(contents(tmp_path / "out")) == {"model.onnx"}
    for device in ("cpu", "cpu:nodes", "portable"):
        assert any(f"on {device} in 16 bits" in run for run in report.checked)


@pytest.mark.parametrize(("largest", "cause"), [(6e4, "overflows in block 0"), (1e6, "fp16")])
def test_fp16_overflow_fails_loudly(one_layer, earlier, largest, cause):
    def enlarge(weights):
        weight = weights["backbone.layers.0.mixer.out_proj.weight"]
        weight.mul_(largest / weight.abs().max())

    with pytest.raises((ExportError, ValueError), match=cause):
        export_checkpoint(one_layer(enlarge), earlier, "fp16")


@pytest.mark.parametrize(("name", "value"), [("D", torch.nan), ("A_log", 100), ("dt_bias", -inf)])
def test_weights_that_are_not_finite_are_refused(one_layer, earlier, name, value):
    source = one_layer(lambda weights: weights[f"backbone.layers.0.mixer.{name}"][0].fill_(value))
    with pytest.raises(ExportError, match=r"weight blocks\.0\.mamba.* not finite"):
        export_checkpoint(source, earlier)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_graph_that_computes_something_else_is_not_kept(one_layer, earlier, monkeypatch, dtype):
    right = pipeline.packed_graph

    def wrong(model):
        model.blocks[0].mamba.A.mul_(1.2)
        return right(model)

    monkeypatch.setattr(pipeline, "packed_graph", wrong)
    with pytest.raises(ExportError, match="differ from PyTorch"):
        export_checkpoint(one_layer(), earlier, dtype)


@pytest.mark.parametrize("faulty", ["cuda", "cuda:nodes"])
def test_a_gpu_is_checked_compiled_and_node_by_node(checkpoint, exported, monkeypatch, faulty):
    def on_the_cpu(parts, sample, devices, **options):
        logits = subgraphs.run_subgraphs(parts, sample, ["cpu"], **options)["cpu"]
        return {device: -logits if device == faulty else logits for device in devices}

    path = exported("mamba2") / "model.onnx"
    references = check.pytorch_references(load(checkpoint("mamba2")))
    monkeypatch.setattr(check, "run_subgraphs", on_the_cpu)
    with pytest.raises(ExportError, match=f"on {faulty}, .* CUDA_VISIBLE_DEVICES="):
        check.prove(path, references)


@pytest.mark.parametrize(
    ("fault", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), ExportError)],
)
def test_a_fault_while_writing_leaves_the_earlier_export(one_layer, earlier, fault, seen):
    def progress(stage, _):
        if stage == "Writing":
            raise fault

    with pytest.raises(seen):
        export_checkpoint(one_layer(), earlier, progress=progress)


def test_no_room_for_the_fp32_subgraphs_is_said_plainly(one_layer, earlier):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def progress(stage, _):
        if stage == "Checking":
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    try:
        with pytest.raises(ExportError, match="free some space"):
            export_checkpoint(one_layer(), earlier, "bf16", progress=progress)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("broken", "stage"),
    [
        ("ssmrt.export.checkpoint.pipeline.read_model", "reading"),
        ("torch.onnx.export", "tracing"),
    ],
)
def test_a_fault_of_ours_is_one_line_that_says_so(one_layer, earlier, monkeypatch, broken, stage):
    def fail(*arguments, **options):
        raise KeyError("lost")

    monkeypatch.setattr(broken, fail)
    with pytest.raises(ExportError, match=f"^ssmrt failed while {stage}.*lost.*a fault in ssmrt"):
        export_checkpoint(one_layer(), earlier)


def test_nan_in_pytorchs_logits_fails_the_check(one_layer, earlier):
    source = one_layer(lambda weights: weights["backbone.norm_f.weight"].fill_(3e38))
    with pytest.raises(ExportError, match=r"in PyTorch, the head .* nothing can be checked"):
        export_checkpoint(source, earlier)


def test_bad_options_are_refused_by_name(one_layer, earlier):
    with pytest.raises(ExportError, match="'fp8' is not supported"):
        export_checkpoint(one_layer(), earlier, "fp8")
    with pytest.raises(ExportError, match="add --quantize"):
        export_checkpoint(one_layer(), earlier, tolerance=0.1)
    with pytest.raises(ExportError, match="own folder"):
        export_checkpoint(one_layer(), one_layer())
