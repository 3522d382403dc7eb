"""Tiny Qwen checkpoints with a prediction head, and the head as a float64 formula.

transformers drops `mtp.*`, so the formula follows vLLM's Qwen3.5 and Qwen3-Next heads. Nothing here
uses ssmrt.
"""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.models import tiny_transformers
from tests.models.draws import randomise
from tests.models.formulas import linear, rms, turn, under

HEAD_DIM, ROTATED, THETA, EPS, TOP_K = 16, 12, 300.0, 1e-2, 2


def save(name, folder):
    """Returns the head's weights, with the embedding and the LM head that it shares."""
    model = tiny_transformers.save(name, folder)
    stored = load_file(folder / "model.safetensors")
    layer = {
        f"mtp.layers.0.{key.partition('layers.1.')[2]}": weight.clone()
        for key, weight in stored.items()
        if "layers.1." in key
    }
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    head = layer | {f"mtp.{norm}.weight": torch.empty(32) for norm in norms}
    randomise(head := head | {"mtp.fc.weight": torch.empty(32, 64)}, seed=1)
    save_file(stored | head, folder / "model.safetensors")
    ends = {"embedding": model.get_input_embeddings(), "lm_head": model.get_output_embeddings()}
    return head | {f"{key}.weight": layer.weight.clone() for key, layer in ends.items()}


def run(weights, states, tokens):
    """The head's logits and states. `states[t]` is the model's before it reads `tokens[t]`."""
    shared, w = under(weights), under(weights, "mtp.")
    embedded = _norm(w, "pre_fc_norm_embedding", shared["embedding.weight"][tokens])
    x = linear(w, "fc", torch.cat([embedded, _norm(w, "pre_fc_norm_hidden", states.double())], -1))
    layer = under(w, "layers.0.")
    x = x + _attention(under(layer, "self_attn."), _norm(layer, "input_layernorm", x))
    x = x + _feed_forward(under(layer, "mlp."), _norm(layer, "post_attention_layernorm", x))
    x = _norm(w, "norm", x)
    return linear(shared, "lm_head", x), x


def _norm(w, name, x):
    return (1 + w[f"{name}.weight"]) * rms(x, eps=EPS)


def _attention(w, x):
    q, gate = linear(w, "q_proj", x).unflatten(-1, (-1, 2, HEAD_DIM)).unbind(-2)
    k, v = (linear(w, name, x).unflatten(-1, (-1, HEAD_DIM)) for name in ("k_proj", "v_proj"))
    half = torch.arange(ROTATED // 2)
    angles = torch.arange(len(x))[:, None, None] * THETA ** (-2 * half.double() / ROTATED)
    q, k = (
        turn(_norm(w, name, each), angles, half, half + len(half))
        for name, each in (("q_norm", q), ("k_norm", k))
    )
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = torch.einsum("thd,shd->hts", q, k) / HEAD_DIM**0.5
    scores = scores.masked_fill(torch.ones(len(x), len(x)).triu(1).bool(), -torch.inf)
    y = torch.einsum("hts,shd->thd", scores.softmax(-1), v)
    return linear(w, "o_proj", (y * gate.sigmoid()).flatten(-2))


def _mlp(w, x):
    return linear(w, "down_proj", F.silu(linear(w, "gate_proj", x)) * linear(w, "up_proj", x))


def _feed_forward(w, x):
    if "gate.weight" not in w:
        return _mlp(w, x)
    scores = linear(w, "gate", x).softmax(-1)
    scores = scores * (scores >= scores.topk(TOP_K).values[:, -1:])
    scores = scores / scores.sum(-1, keepdim=True)
    routed = sum(s[:, None] * _mlp(under(w, f"experts.{e}."), x) for e, s in enumerate(scores.T))
    shared = _mlp(under(w, "shared_expert."), x)
    return routed + linear(w, "shared_expert_gate", x).sigmoid() * shared
