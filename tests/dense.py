"""The plain formulas, in one process and in fp64. Nothing here imports the package."""

import torch
import torch.nn.functional as F


def leaf(tensor, dtype=None):
    return tensor.detach().to(dtype or tensor.dtype).clone().requires_grad_()


def assert_near(actual, expected, tolerance=1e-5):
    """The error relative to the whole expected tensor is within `tolerance`. NaN never passes."""
    actual, expected = (torch.as_tensor(x, dtype=torch.float64).detach().cpu() for x in (actual, expected))
    assert actual.shape == expected.shape, f"{actual.shape} != {expected.shape}"
    error, size = (actual - expected).norm().item(), expected.norm().item()
    assert error <= tolerance * max(size, 1e-9), f"error {error:.3g} on a norm of {size:.3g}"


def transformed(logits, temperature=1.0, softcap=None):
    return (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature


def cross_entropy(
    logits, labels, ignore_index=-100, reduction="mean", token_weights=None, label_smoothing=0.0, z_loss=0.0,
    softcap=None,
):  # fmt: skip
    z = transformed(logits, softcap=softcap)
    losses = F.cross_entropy(
        z.reshape(-1, z.shape[-1]),
        labels.flatten(),
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view(labels.shape)
    weights = (labels != ignore_index).double() * (1 if token_weights is None else token_weights)
    losses = (losses + z_loss * z.logsumexp(-1) ** 2) * weights
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum().clamp(min=1e-30)}[reduction]


def log_probs_and_entropy(logits, labels, ignore_index=-100, **transform):
    log_p, counts = transformed(logits, **transform).log_softmax(-1), labels != ignore_index
    picked = log_p.gather(-1, (labels * counts)[..., None])[..., 0]
    return picked * counts, -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1) * counts


def zigzag(lengths, rank, ranks):
    """The positions that a CP rank holds of sequences packed one after another."""
    sequences = torch.arange(sum(lengths)).split(list(lengths))
    if ranks == 1:
        return torch.cat(sequences)
    return torch.cat([s.view(2 * ranks, len(s) // (2 * ranks))[[rank, -1 - rank]].flatten() for s in sequences])


def kl(p, q):
    """Of probabilities. A column where `p` is 0 adds nothing, to the value or to the gradient."""
    return (p * (torch.where(p > 0, p, 1).log() - torch.where(p > 0, q, 1).log())).sum(-1)


def divergence(logits, teacher_logits, kind="forward_kl", beta=0.5, temperature=1.0, mask=None, reduction="mean"):
    q, p = (logits / temperature).softmax(-1), (teacher_logits.detach() / temperature).softmax(-1)
    m = beta * p + (1 - beta) * q
    values = {"forward_kl": kl(p, q), "reverse_kl": kl(q, p), "jsd": beta * kl(p, m) + (1 - beta) * kl(q, m)}[kind]
    mask = torch.ones_like(values) if mask is None else mask
    values = values * mask
    return {"none": values, "sum": values.sum(), "mean": values.sum() / mask.sum().clamp(min=1)}[reduction]


def log_probs_at(logits, ids, **transform):
    return torch.where(ids >= 0, transformed(logits, **transform).log_softmax(-1).gather(-1, ids.clamp(min=0)), 0)


def top_k_kl(logits, ids, teacher_log_probs, temperature=1.0):
    """Over the columns `ids`, and one more for all the others."""
    q, p = (logits / temperature).softmax(-1), teacher_log_probs.exp() * (ids >= 0)
    is_chosen = F.one_hot(ids + 1, q.shape[-1] + 1).sum(-2)[..., 1:] > 0
    q = torch.cat([q.gather(-1, ids.clamp(min=0)), (q * ~is_chosen).sum(-1, keepdim=True)], -1)
    return kl(torch.cat([p, 1 - p.sum(-1, keepdim=True)], -1), q)


def policy_losses(log_probs, old, advantages, mask, kind="ppo", clip_low=0.2, clip_high=0.2, dual_clip=None):
    ratio = (log_probs - old).exp()
    if kind == "gspo":
        whole = (((log_probs - old) * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)).exp()
        ratio = whole.detach() * (log_probs - log_probs.detach()).exp()
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high)
    ppo = torch.maximum(-advantages * ratio, -advantages * clipped)
    if dual_clip:
        ppo = torch.where(advantages < 0, torch.minimum(ppo, -advantages * dual_clip), ppo)
    t = 1 + 0.05 * (advantages <= 0).double()
    moved = (log_probs.exp() - torch.as_tensor(old).exp()).detach()
    is_inside = torch.where(advantages > 0, moved <= clip_high, moved >= -clip_low)
    losses = {
        "dppo": -advantages * ratio.detach().clamp(max=20) * is_inside * log_probs,
        "cispo": -clipped.detach() * advantages * log_probs,
        "sapo": -advantages * 4 / t * torch.sigmoid(t * (ratio - 1)),
        "reinforce": -advantages * log_probs,
    }
    return losses.get(kind, ppo) * mask


def kl_estimates(log_probs, ref, kind="k3", cap=None):
    d = ref - log_probs
    estimates = {"k1": -d, "k2": d * d / 2, "k3": d.exp() - d - 1}[kind]
    return estimates if cap is None else estimates.clamp(-cap, cap)


def average(losses, masks, kind="token", constant_length=None):
    """Of lists with one tensor for each sequence."""
    sums = [((loss * mask).sum(), mask.sum()) for loss, mask in zip(losses, masks, strict=True) if mask.any()]
    if kind == "token":
        return sum(total for total, _ in sums) / sum(count for _, count in sums)
    return sum(total / (constant_length or count) for total, count in sums) / len(sums)


def over_support(logits, labels, support, ignore_index=-100, **transform):
    """The log-probs and the entropy of a softmax over each token's `support` and its label."""
    counts = labels != ignore_index
    ids = torch.cat([(labels * counts)[..., None], support.masked_fill(~counts[..., None], -1)], -1)
    is_kept = F.one_hot(ids + 1, logits.shape[-1] + 1).sum(-2)[..., 1:] > 0
    return log_probs_and_entropy(
        transformed(logits, **transform).masked_fill(~is_kept, -torch.inf), labels, ignore_index
    )
