"""For ``verl.utils.kernel.linear_cross_entropy``."""

from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss._checks import check_choice, check_float, check_integer
from nemo_distloss.distributed.groups import resolve
from nemo_distloss.vocab.geometry import Vocab
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.fused import FusedLogits
from nemo_distloss.vocab.head.plan import HeadOptions
from nemo_distloss.vocab.head.source import HeadHint

# Megatron's operations whose backward adds a gradient up over TP.
_SUMMING = ("_GatherFromSequenceParallelRegionBackward", "_CopyToModelParallelRegionBackward")


def _caller_adds_up(hidden: Tensor, group: ProcessGroup | None) -> bool:
    """Whether the ranks' parts of the gradient of ``hidden`` are added up after this function's backward.

    verl's kernel leaves that to its caller. verl's Megatron model does it only under sequence parallelism, by way of
    the gather that made ``hidden``. That gather is found behind any views, selections and constant factors.
    """
    if group is None or group is not resolve("auto", "tp"):
        return True
    node = hidden.grad_fn
    while node is not None and "ParallelRegion" not in node.name():
        earlier = [each for each, _ in node.next_functions if each is not None]
        node = earlier[0] if len(earlier) == 1 else None
    return node is not None and node.name() in _SUMMING and getattr(node, "tensor_parallel_output_grad", True)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Despite the name, the labels' log-probs and each token's entropy, both flat: ``[tokens]``.

    The gradient of ``hidden`` is this rank's part, which the caller adds up over TP. But on Megatron's TP group it is
    the whole sum, unless ``hidden`` comes from Megatron's gather or copy for TP, which add it up. As in verl's kernel,
    the logits of 16-bit inputs stay in fp32.

    Args:
        hidden: ``[..., H]``, whole on every rank.
        weight: ``[columns on this rank, H]``.
        labels: Already shifted. They are flattened as they lie, and so is ``hidden``.
        reduction: ``"sum"`` and ``"mean"`` reduce the log-probs, and leave the entropy as it is.
        dist_process_group: The TP group. ``None`` means that this rank has the whole vocabulary.
    """
    reduction = str(reduction).lower()
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    check_float("hidden", hidden)
    check_integer("labels", labels)
    vocab = Vocab(None, dist_process_group)
    rows = hidden.reshape(hidden.shape[:-1].numel(), *hidden.shape[-1:])
    is_partial = _caller_adds_up(hidden, dist_process_group)
    logits = FusedLogits(rows, weight, None, vocab, HeadOptions(), partial_hidden_grad=is_partial, wide_logits=True)
    head = Head(logits.with_hint(HeadHint(rows=len(rows))))  # verl masks no label, so forward has none to look for
    log_probs, entropy, _ = head.token_log_probs(labels.flatten(), temperature=temperature, entropy=True)
    assert entropy is not None
    if reduction == "none":
        return log_probs, entropy
    return log_probs.sum() / (max(1, len(log_probs)) if reduction == "mean" else 1), entropy
