"""Which definition of A a Mamba-3 checkpoint was trained with, decided from its loss."""

import argparse
import inspect
import re
import shlex

import pytest
import torch

from ssmrt.export import export_checkpoint
from ssmrt.export.checkpoint.probe import choose_mamba3_decay
from ssmrt.models import create, load, make_trainable, save
from ssmrt.runtime import Generator
from ssmrt.runtime.text.tokenizer import ByteTokenizer
from tests.export.checkpoint.test_trained import error

BOTH_LOSSES = r"([\d.]+) with heavy_tail and ([\d.]+) with softplus"


def decay_of(model):
    assert model.blocks[0].mamba.config == model.config.blocks[0].mamba
    return model.config.blocks[0].mamba.decay


@pytest.mark.parametrize("name", ["mamba3_siso", "mamba3_mimo"])
def test_upstreams_models_are_found_to_be_heavy_tail(checkpoint, name):
    model = load(checkpoint(name), mamba3_decay="softplus")
    choose_mamba3_decay(model, ByteTokenizer())
    note = model.config.notes[-1]
    heavy_tail, softplus = map(float, re.search(BOTH_LOSSES, note).groups())
    assert (decay_of(model), heavy_tail < softplus) == ("heavy_tail", True)
    assert "assumed" not in note


@pytest.mark.slow
def test_a_model_that_was_trained_with_softplus_is_exported_with_it(checkpoint, tmp_path):
    torch.manual_seed(0)
    model = make_trainable(load(checkpoint("mamba3_siso"), mamba3_decay="softplus"))
    modules = (inspect, re, shlex, argparse)
    text = torch.tensor(list("".join(map(inspect.getsource, modules)).encode()))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=120)
    for _ in range(120):
        ids = text[torch.randint(len(text) - 129, (8, 1)) + torch.arange(129)]
        torch.nn.functional.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    save(model, tmp_path / "in")
    report = export_checkpoint(tmp_path / "in", tmp_path / "out")
    assert re.search(f"A is softplus.*{BOTH_LOSSES}", str(report))
    with Generator(tmp_path / "out", device="cpu") as generator, torch.no_grad():
        assert error(generator.logits(ids[0].tolist()), model.eval()(ids[:1])[0].numpy()) < 1e-4


def test_where_nothing_decides_it_heavy_tail_is_said_to_be_assumed(tmp_path):
    torch.manual_seed(0)
    mixer = {"layer": "Mamba3", "d_state": 16, "headdim": 16}
    untrained = create({"d_model": 32, "n_layer": 1, "vocab_size": 256, "ssm_cfg": mixer})
    with torch.no_grad():
        untrained.embedding.mul_(20)
    save(untrained, tmp_path)
    assert "assumed" in load(tmp_path).config.notes[0]
    for tokenizer in (None, ByteTokenizer()):
        model = load(tmp_path, mamba3_decay="softplus")
        assert decay_of(model) == "softplus"
        choose_mamba3_decay(model, tokenizer)
        assert decay_of(model) == "heavy_tail"
        assert "assumed" in model.config.notes[-1]
