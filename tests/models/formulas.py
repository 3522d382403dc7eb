"""mamba_ssm's layers as float64 recurrences over a state dict. Nothing here uses ssmrt."""

import math

import torch
import torch.nn.functional as F


def under(weights, prefix=""):
    return {k.removeprefix(prefix): v.double() for k, v in weights.items() if k.startswith(prefix)}


def linear(w, name, x):
    return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def conv(w, name, x):
    weight = w[f"{name}.weight"]
    padded = F.pad(x.mT, (weight.shape[-1] - 1, 0))
    return F.conv1d(padded, weight, w.get(f"{name}.bias"), groups=len(weight)).mT


def rms(x, groups=1, eps=1e-5):
    x = x.unflatten(-1, (groups, -1))
    return (x / (x.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2)


def norm(w, name, x):
    if f"{name}.bias" in w:
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])
    return w[f"{name}.weight"] * rms(x)


def scan(x, dt, A, B, C, state=0):
    """x, dt: (batch, length, channels); A: (channels, n); B, C: (batch, length, groups, n)."""
    B, C = (m.repeat_interleave(x.shape[-1] // m.shape[2], 2) for m in (B, C))
    ys = []
    for t in range(x.shape[1]):
        state = (dt[:, t, :, None] * A).exp() * state + (dt * x)[:, t, :, None] * B[:, t]
        ys.append((state * C[:, t]).sum(-1))
    return torch.stack(ys, 1), state


def turn(x, angles, first, second):
    pairs = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles)
    x = x.clone()
    x[..., first], x[..., second] = pairs.real, pairs.imag
    return x


def mamba1_branch(w, x, z, suffix=""):
    A = -w[f"A{suffix}_log"].exp()
    x = F.silu(conv(w, f"conv1d{suffix}", x))
    rank, n = w["dt_proj.weight"].shape[1], A.shape[1]
    dt, B, C = linear(w, f"x_proj{suffix}", x).split([rank, n, n], -1)
    y, _ = scan(x, F.softplus(linear(w, f"dt_proj{suffix}", dt)), A, B[:, :, None], C[:, :, None])
    return (y + w[f"D{suffix}"] * x) * F.silu(z)


def mamba1(w, u, **_):
    return linear(w, "out_proj", mamba1_branch(w, *linear(w, "in_proj", u).chunk(2, -1)))


def mamba2(
    w, u, *, headdim, d_state, ngroups=1, dt_limit=(0, math.inf), norm_before_gate=False, **_
):
    heads = len(w["A_log"])
    d_ssm, d_BC = heads * headdim, ngroups * d_state
    d_mlp = w["out_proj.weight"].shape[1] - d_ssm
    z0, x0, z, xBC, dt = linear(w, "in_proj", u).split(
        [d_mlp, d_mlp, d_ssm, d_ssm + 2 * d_BC, heads], -1
    )
    x, B, C = F.silu(conv(w, "conv1d", xBC)).split([d_ssm, d_BC, d_BC], -1)
    dt = F.softplus(dt + w["dt_bias"]).clamp(*dt_limit).repeat_interleave(headdim, -1)
    A = -w["A_log"].exp().repeat_interleave(headdim)[:, None]
    start = w["init_states"].flatten(0, 1) if "init_states" in w else 0
    y, _ = scan(x, dt, A, B.unflatten(-1, (ngroups, -1)), C.unflatten(-1, (ngroups, -1)), start)
    y = y + w["D"].repeat_interleave(d_ssm // len(w["D"])) * x
    if "norm.weight" not in w:
        y = y * F.silu(z)
    elif norm_before_gate:
        y = w["norm.weight"] * rms(y, ngroups) * F.silu(z)
    else:
        y = w["norm.weight"] * rms(y * F.silu(z), ngroups)
    return linear(w, "out_proj", torch.cat([F.silu(z0) * x0, y], -1))


def mamba3(w, u, *, headdim, ngroups=1, rope_fraction=0.5, A_floor=1e-4, decay="heavy_tail", **_):
    heads, rank, n = w["B_bias"].shape
    pairs, d_BC = int(n * rope_fraction) // 2, rank * ngroups * n
    widths = [heads * headdim] * 2 + [d_BC] * 2 + [heads] * 3 + [pairs]
    z, x, B, C, dt, alpha, trap, phi = linear(w, "in_proj", u).split(widths, -1)
    z, x = (m.unflatten(-1, (heads, 1, headdim)) for m in (z, x))
    dt, mix = F.softplus(dt + w["dt_bias"]), trap.sigmoid()
    rate = (
        F.softplus(alpha)
        if decay == "softplus"
        else torch.where(alpha >= 0, 1 + alpha, 1 / (1 - alpha))
    )
    kept = (-rate.clamp(min=A_floor) * dt).exp()
    theta = (math.pi * phi.tanh()[:, :, None] * dt[..., None]).cumsum(1)[:, :, :, None]
    j = torch.arange(pairs)
    pairing = (j, j + n // 2) if "mimo_x" in w else (2 * j, 2 * j + 1)

    def rotated(name, m):
        m = norm(w, f"{name}_norm", m.unflatten(-1, (rank, ngroups, n))).transpose(2, 3)
        return turn(m.repeat_interleave(heads // ngroups, 2) + w[f"{name}_bias"], theta, *pairing)

    k, q, v = rotated("B", B), rotated("C", C), x * w.get("mimo_x", 1)
    state, before, outputs = 0, 0, []
    for t in range(u.shape[1]):
        now = v[:, t].mT @ k[:, t]
        e, step, share = (m[:, t, :, None, None] for m in (kept, dt, mix))
        state, before = e * (state + (1 - share) * step * before) + share * step * now, now
        outputs.append(q[:, t] @ state.mT)
    o = torch.stack(outputs, 1) + w["D"][:, None, None] * v
    if "norm.weight" in w:
        o = rms(o) * w["norm.weight"].view(heads, 1, headdim)
    y = (o * F.silu(z * w.get("mimo_z", 1)) * w.get("mimo_o", 1)).sum(3)
    return linear(w, "out_proj", y.flatten(2))


def attention(
    w,
    u,
    *,
    num_heads,
    num_heads_kv=None,
    head_dim=None,
    causal=False,
    softmax_scale=None,
    rotary_emb_dim=0,
    rotary_emb_base=10000,
    rotary_emb_interleaved=False,
    **_,
):
    head_dim, kv_heads = head_dim or u.shape[-1] // num_heads, num_heads_kv or num_heads
    d_mlp = w["out_proj.weight"].shape[1] - num_heads * head_dim
    qkv, up, gate = linear(w, "in_proj", u).split(
        [(num_heads + 2 * kv_heads) * head_dim, d_mlp, d_mlp], -1
    )
    qkv = conv(w, "conv1d", qkv) if "conv1d.weight" in w else qkv
    q, k, v = (
        qkv.unflatten(-1, (-1, head_dim)).transpose(1, 2).split([num_heads, kv_heads, kv_heads], 1)
    )
    if rotary_emb_dim:
        j = torch.arange(rotary_emb_dim // 2)
        angles = torch.arange(u.shape[1])[:, None] * rotary_emb_base ** (
            -2 * j.double() / rotary_emb_dim
        )
        pairing = (2 * j, 2 * j + 1) if rotary_emb_interleaved else (j, j + len(j))
        q, k = turn(q, angles, *pairing), turn(k, angles, *pairing)
    y = F.scaled_dot_product_attention(
        q, k, v, is_causal=causal, scale=softmax_scale, enable_gqa=True
    )
    return linear(w, "out_proj", torch.cat([y.transpose(1, 2).flatten(2), up * F.silu(gate)], -1))


def language_model(weights, config, input_ids, decay="heavy_tail"):
    w, options = under(weights, "backbone."), config["ssm_cfg"]
    mamba = {"Mamba1": mamba1, "Mamba2": mamba2, "Mamba3": mamba3}[options.get("layer", "Mamba1")]
    h = w["embedding.weight"][input_ids]
    for index in range(config["n_layer"]):
        layer = under(w, f"layers.{index}.")
        mixer, u = under(layer, "mixer."), norm(layer, "norm", h)
        if index in config.get("attn_layer_idx", []):
            h = h + attention(mixer, u, **config["attn_cfg"])
        else:
            h = h + mamba(mixer, u, decay=decay, **options)
        if config.get("d_intermediate"):
            up, gate = linear(layer, "mlp.fc1", norm(layer, "norm2", h)).chunk(2, -1)
            h = h + linear(layer, "mlp.fc2", up * F.silu(gate))
    return norm(w, "norm_f", h) @ weights["lm_head.weight"].double().T
