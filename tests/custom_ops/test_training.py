"""Training on the ops' own backward passes."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from ssmrt.custom_ops import references_only
from ssmrt.export import stand_ins

TEXT = torch.tensor(list(b"the state decays, the input is added, and the output is read. " * 4))
MIXERS = {
    "Mamba1": {"d_state": 4},
    "Mamba2": {"d_state": 8, "headdim": 8},
    "Mamba3": {"d_state": 8, "headdim": 8},
}


def loss_curve(layer, context, device):
    torch.manual_seed(0)
    with stand_ins():
        from mamba_ssm.models.config_mamba import MambaConfig
        from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

        options = {"layer": layer, **MIXERS[layer]}
        model = MambaLMHeadModel(MambaConfig(16, n_layer=1, vocab_size=128, ssm_cfg=options))
    optimizer, losses = torch.optim.AdamW(model.to(device).parameters(), lr=5e-3), []
    with context():
        for _ in range(200):
            windows = TEXT[torch.randint(len(TEXT) - 12, (4, 1)) + torch.arange(13)].to(device)
            loss = F.cross_entropy(model(windows[:, :-1]).logits.transpose(1, 2), windows[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.slow
@pytest.mark.parametrize("layer", MIXERS)
def test_200_steps_follow_the_loss_curve_of_plain_autograd(layer, torch_device):
    ours, plain = (loss_curve(layer, way, torch_device) for way in (nullcontext, references_only))
    assert plain[-10:].mean() < plain[0] / 5
    torch.testing.assert_close(ours, plain, rtol=1e-3, atol=0)
