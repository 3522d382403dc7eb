"""Quantised exports of trained checkpoints, judged by their perplexity on real text."""

import numpy as np
import onnx
import pytest
import torch

from benchmarks.quantization import perplexity, plainly_rounded
from ssmrt.export import ExportError, export_checkpoint
from ssmrt.runtime import Generator, InputError
from tests.export.checkpoint.test_trained import DEVICES, NAMES, error
from tests.models import tiny_transformers

SLOW = pytest.mark.slow


def graph_of(folder):
    return onnx.load(folder / "model.onnx", load_external_data=False).graph


def logits_of(folder, ids, device="cpu"):
    with Generator(folder, device=device) as generator:
        return generator.logits(ids)


def divergence(expected, actual):
    before, after = (torch.as_tensor(logits).log_softmax(-1) for logits in (expected, actual))
    return float((before.exp() * (before - after)).sum(-1).mean())


@pytest.fixture(
    scope="module", params=["mamba2", *(pytest.param(n, marks=SLOW) for n in NAMES[1:])]
)
def trained(request, checkpoint, tmp_path_factory):
    source, folder = checkpoint(request.param), tmp_path_factory.mktemp("quantised")
    reports = {q: export_checkpoint(source, folder / q, quantize=q) for q in ("int8", "int4")}
    with np.load(source / "expected.npz") as upstream:
        return source, reports, upstream["input_ids"][0].tolist(), upstream["logits"][0]


@pytest.mark.parametrize("device", DEVICES)
def test_int8_costs_under_one_percent_of_perplexity(trained, device):
    _, reports, ids, upstream = trained
    logits = logits_of(reports["int8"].path, ids, device)
    before, after = (perplexity(lambda _, x=x: torch.tensor(x), [ids]) for x in (upstream, logits))
    assert after < 1.01 * before


def test_int4_is_nearer_to_the_original_than_rounding_to_nearest(trained):
    source, reports, ids, upstream = trained
    nearest = plainly_rounded(source, reports["int4"].path)(torch.tensor([ids]))[0]
    ours = logits_of(reports["int4"].path, ids)
    assert divergence(upstream, ours) < 0.7 * divergence(upstream, nearest)


def test_the_report_gives_the_size_and_a_divergence_like_that_on_real_text(trained):
    _, reports, ids, upstream = trained
    for report in reports.values():
        assert report.size == sum(path.stat().st_size for path in report.path.iterdir())
        assert 0.25 < report.divergence / divergence(upstream, logits_of(report.path, ids)) < 4
        assert "diverges" in str(report)


def test_the_tied_embedding_is_stored_once_and_dt_is_left_alone(trained):
    graph = graph_of(trained[1]["int4"].path)
    makers = {name: node for node in graph.node for name in node.output}
    (lookup,) = (node for node in graph.node if node.op_type == "QuantizedEmbedding")
    assert lookup.input[0] == makers["logits"].input[1]
    for scan in (node for node in graph.node if node.op_type.endswith("Scan")):
        maker = makers[scan.input[1]]
        while maker.op_type in ("Split", "Reshape"):
            maker = makers[maker.input[0]]
        assert maker.op_type in ("Gemm", "MatMul")


def test_a_state_of_another_precision_is_refused(trained):
    _, reports, ids, _ = trained
    with Generator(reports["int8"].path) as fine, Generator(reports["int4"].path) as coarse:
        state = fine.prefill(ids[:9])
        with pytest.raises(InputError, match="model"):
            coarse.generate(ids[9:12], state=state)


@pytest.mark.parametrize(
    "family",
    [f if f == "jamba" else pytest.param(f, marks=SLOW) for f in tiny_transformers.FAMILIES],
)
def test_every_family_quantises(family, tmp_path):
    model = tiny_transformers.save(family, tmp_path / "in")
    ids = torch.randint(model.config.vocab_size, (1, 40), generator=torch.manual_seed(0))
    expected = tiny_transformers.reference_logits(model, ids)[0].numpy()
    report = export_checkpoint(tmp_path / "in", tmp_path / "out", quantize="int8")
    assert "QuantizedLinear" in report.ops
    actual = logits_of(tmp_path / "out", ids[0].tolist())
    for weight in model.parameters():  # how much this random model makes of errors of that size
        weight.mul_(1 + 0.005 * torch.randn(weight.shape))
    shaken = tiny_transformers.reference_logits(model, ids)[0].numpy()
    # A token whose experts nearly tie may get others, so the typical token is what counts.
    ours, noise = (np.median(list(map(error, logits, expected))) for logits in (actual, shaken))
    assert ours < 3 * noise
    by_nodes = logits_of(tmp_path / "out", ids[0].tolist(), "cpu:nodes")
    assert np.median(list(map(error, by_nodes, expected))) < 3 * noise


def test_a_file_that_quantising_ruins_is_refused_unless_a_tolerance_allows_it(tmp_path):
    model = tiny_transformers.build("llama")
    # One input that is always zero has huge weights, which leave the others no integer steps.
    model.model.norm.weight.mul_(5)[0] = 0
    model.lm_head.weight[:, 0] = 1000
    model.save_pretrained(tmp_path / "in")
    with pytest.raises(ExportError, match=r"in int8 the model diverges .* --tolerance"):
        export_checkpoint(tmp_path / "in", tmp_path / "out", quantize="int8")
    assert not (tmp_path / "out").exists()
    report = export_checkpoint(tmp_path / "in", tmp_path / "out", quantize="int8", tolerance=100)
    assert report.divergence > 0.5


def test_an_unknown_quantisation_is_refused(checkpoint, tmp_path):
    with pytest.raises(ExportError, match="'int3' is not supported; use int8 or int4"):
        export_checkpoint(checkpoint("mamba2"), tmp_path, quantize="int3")
