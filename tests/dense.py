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
