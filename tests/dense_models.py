"""Whole models in plain torch, from weights under Megatron's checkpoint keys. Nothing here imports the package."""

import math

import torch
import torch.nn.functional as F


def moe(x, gate, fc1, fc2, k, normalize=True, kept=None):
    """A loop over tokens. Returns the output, the balance loss and the z-loss."""
    logits = x @ gate.T
    probs, rows, chosen = logits.softmax(-1), [], torch.zeros(len(gate), dtype=x.dtype)
    for token, (row, scores) in enumerate(zip(x, probs, strict=True)):
        weights, experts = scores.topk(k)
        total = row * 0
        for weight, expert in zip(weights / weights.sum() if normalize else weights, experts.tolist(), strict=True):
            chosen[expert] += 1
            if kept is None or (token, expert) in kept:
                total = total + weight * mlp(row, fc1[expert], fc2[expert])
        rows.append(total)
    balance = len(gate) * (probs.mean(0) * chosen / chosen.sum()).sum()
    return torch.stack(rows), balance, logits.logsumexp(-1).square().mean()


def deepseek_moe(x, gate, fc1, fc2, k, groups=1, group_topk=1, bias=0, scale=1, choices=None):
    """DeepSeek-V3's equations 12 to 16, a token at a time. Returns the output and the choices."""
    rows, chosen, size = [], [], len(gate) // groups
    for token, row in enumerate(x):
        scores = (gate @ row).sigmoid()
        biased = (scores + bias).tolist()
        worth = [sum(sorted(biased[g * size :][:size])[-(k // group_topk) :]) for g in range(groups)]
        best_groups = sorted(range(groups), key=worth.__getitem__)[-group_topk:]
        experts = sorted((e for e in range(len(gate)) if e // size in best_groups), key=lambda e: -biased[e])[:k]
        experts = experts if choices is None else choices[token].tolist()
        rows.append(sum(scale * scores[e] / scores[experts].sum() * mlp(row, fc1[e], fc2[e]) for e in experts))
        chosen.append(experts)
    return torch.stack(rows), torch.tensor(chosen)


def deepseek_balance(x, gate, k):
    """Equations 17 to 20, for the tokens of one sequence."""
    scores = (x @ gate.T).sigmoid()
    f = len(gate) / (k * len(x)) * scores.topk(k).indices.flatten().bincount(minlength=len(gate)).double()
    return (f * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()


def mlp(x, fc1, fc2):
    pre = x @ fc1.T
    width = fc2.shape[1]
    return (F.gelu(pre) if len(fc1) == width else F.silu(pre[..., :width]) * pre[..., width:]) @ fc2.T


def _attend(qkv, heads, groups, visible, rotary):
    rows, length, _ = qkv.shape
    per_group = qkv.view(rows, length, groups, heads // groups + 2, -1)
    q = per_group[:, :, :, :-2].flatten(2, 3)
    k, v = (per_group[:, :, :, i].repeat_interleave(heads // groups, 2) for i in (-2, -1))
    width = q.shape[-1]
    if rotary:
        angles = torch.arange(length)[:, None, None] * 10000.0 ** (-torch.arange(0, width, 2).double() / width)

        def rotate(x):
            a, b = x.chunk(2, -1)
            return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

        q, k = rotate(q), rotate(k)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(width)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~visible, -math.inf).softmax(-1), v).flatten(2)


def llama(w, tokens, heads=4, groups=2, top_k=2, real=None, choices=None, experts_of=None):
    """The logits over the padded vocabulary, and each MoE layer's two losses over the real ones of these tokens.

    A list given as `choices` gets, for each MoE layer, how often each expert was chosen.
    `experts_of(number, weights, hidden)` replaces an MoE layer's output.
    """
    x, extras = w["embedding.word_embeddings.weight"][tokens], []
    real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real
    causal = torch.ones(tokens.shape[1], tokens.shape[1]).tril().bool()
    layers = {key.removeprefix("decoder.layers."): value for key, value in w.items() if "decoder.layers." in key}
    if any(key[0].isdigit() for key in layers):  # dense and MoE layers alternate, so they are not stacked
        depth = 1 + max(int(key[0]) for key in layers)
        layers = [{key[2:]: v for key, v in layers.items() if key[0] == str(i)} for i in range(depth)]
    else:
        layers = [{key: v[i] for key, v in layers.items()} for i in range(len(next(iter(layers.values()))))]

    def norm(x, weight):
        return F.rms_norm(x, x.shape[-1:], weight, 1e-5)

    for number, p in enumerate(layers):
        for name in [key.removesuffix("adapter.linear_in.weight") for key in p if "linear_in" in key]:  # LoRA
            p[name + "weight"] = (
                p[name + "weight"] + p[name + "adapter.linear_out.weight"] @ p[name + "adapter.linear_in.weight"]
            )
        qkv = norm(x, p["self_attention.linear_qkv.layer_norm_weight"]) @ p["self_attention.linear_qkv.weight"].T
        x = x + _attend(qkv, heads, groups, causal, True) @ p["self_attention.linear_proj.weight"].T
        h = norm(x, p.get("pre_mlp_layernorm.weight", p.get("mlp.linear_fc1.layer_norm_weight")))
        if "mlp.router.weight" not in p:
            x = x + mlp(h, p["mlp.linear_fc1.weight"], p["mlp.linear_fc2.weight"])
            continue
        if experts_of:
            x = x + experts_of(number, p, h)
            continue
        experts = (p[f"mlp.experts.experts.linear_fc{i}.weight"] for i in (1, 2))
        routed, *losses = moe(h[real], p["mlp.router.weight"], *experts, top_k)
        x = x.index_put((real,), routed, accumulate=True)
        extras.append(torch.stack(losses))
        if choices is not None:
            scores = h[real] @ p["mlp.router.weight"].T
            choices.append(scores.topk(top_k).indices.flatten().bincount(minlength=scores.shape[1]))
        if "mlp.shared_experts.linear_fc1.weight" in p:
            x = x + mlp(h, *(p[f"mlp.shared_experts.linear_fc{i}.weight"] for i in (1, 2)))
    head = w.get("output_layer.weight", w["embedding.word_embeddings.weight"])
    return norm(x, w["decoder.final_layernorm.weight"]) @ head.T, extras


def multi_token_logits(w, tokens, depths):
    """DeepSeek-V3's equations 21 to 23: for each depth, the logits at the positions that have a token so far ahead."""
    embedding = w["embedding.word_embeddings.weight"]
    as_it_is = {"output_layer.weight": torch.eye(embedding.shape[1]).double()}
    hidden, found = llama(w | as_it_is, tokens)[0], []
    for depth in range(min(depths, tokens.shape[1] - 1)):
        p = {key.removeprefix(f"mtp.layers.{depth}."): value for key, value in w.items()}
        parts = {"enorm.weight": embedding[tokens[:, depth + 1 :]], "hnorm.weight": hidden[:, :-1]}
        x = torch.cat([F.rms_norm(part, part.shape[-1:], p[key], 1e-5) for key, part in parts.items()], -1)
        x = x @ p["eh_proj.weight"].T
        layer = {
            f"decoder.layers.0.{key.partition('.')[2]}": value
            for key, value in p.items()
            if key.startswith(("transformer_layer.", "mtp_model_layer."))
        }
        ends = {
            "embedding.word_embeddings.weight": x.flatten(0, 1),
            "decoder.final_layernorm.weight": p["final_layernorm.weight"],
        }
        hidden = llama(layer | ends | as_it_is, torch.arange(x.shape[:2].numel()).view(x.shape[:2]))[0]
        found.append(hidden @ w.get("output_layer.weight", embedding).T)
    return found


def bert(w, ids, real, types, heads=4):
    """The final hidden states and, if the weights have the heads, the token and sentence-order logits."""

    def apply(function, x, name, layer=...):
        return function(x, w[f"{name}.weight"][layer], w[f"{name}.bias"][layer])

    def norm(x, weight, bias):
        return F.layer_norm(x, x.shape[-1:], weight, bias, 1e-12)

    x = w["embedding.word_embeddings.weight"][ids] + w["embedding.tokentype_embeddings.weight"][types]
    x = apply(norm, x + w["embedding.position_embeddings.weight"][: ids.shape[1]], "embedding_norm")
    for i in range(len(w["encoder.layers.mlp.linear_fc1.weight"])):
        qkv = apply(F.linear, x, "encoder.layers.self_attention.linear_qkv", i)
        attended = _attend(qkv, heads, heads, real.bool()[:, None, None], False)
        x = x + apply(F.linear, attended, "encoder.layers.self_attention.linear_proj", i)
        x = apply(norm, x, "encoder.layers.post_att_layernorm", i)
        h = F.gelu(apply(F.linear, x, "encoder.layers.mlp.linear_fc1", i))
        x = apply(
            norm, x + apply(F.linear, h, "encoder.layers.mlp.linear_fc2", i), "encoder.layers.post_mlp_layernorm", i
        )
    if "output_layer.bias" not in w:
        return x, None, None
    h = apply(norm, F.gelu(apply(F.linear, x, "lm_head.dense")), "lm_head.layer_norm")
    orders = apply(F.linear, apply(F.linear, x[:, 0], "pooler.dense").tanh(), "binary_head")
    return x, F.linear(h, w["embedding.word_embeddings.weight"], w["output_layer.bias"]), orders
