"""For ``slime.utils.ppo_utils.calculate_log_probs_and_entropy``."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss._checks import check_count, check_integer, check_shape
from nemo_distloss.vocab.geometry import Vocab
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.logits import Logits


def calculate_log_probs_and_entropy(
    logits: Tensor,
    tokens: Tensor,
    tp_group: ProcessGroup | None,
    with_entropy: bool = False,
    chunk_size: int = -1,
    log_prob_keep_mask: Tensor | None = None,
    with_entropy_grad: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """The tokens' log-probs as ``[tokens, 1]`` and, on request, the entropy as ``[tokens]``.

    Without any token both are ``[0]``, as slime's are.

    Args:
        logits: ``[tokens on this rank, columns on this rank]``.
        tokens: Already shifted, and already cut for CP.
        chunk_size: slime's bound on the rows that it copies at once. Here none are, unless there is a mask.
        log_prob_keep_mask: In the logits' shape. The log-probs are then over these columns and the token's own,
            from a masked copy of the logits. The entropy stays that of the whole vocabulary.
    """
    check_count("chunk_size", chunk_size, minimum=-1)
    # slime wraps each group, and unwraps it only in the collectives that it knows.
    vocab = Vocab(None, getattr(tp_group, "group", tp_group))
    head = Head(Logits(logits, vocab))
    if len(head.shape) != 1:
        raise ValueError(f"logits must have shape (tokens, columns on this rank), got {tuple(logits.shape)}")
    if log_prob_keep_mask is None:
        log_probs, entropy, _ = head.token_log_probs(tokens, entropy=with_entropy)
    else:
        check_shape("log_prob_keep_mask", log_prob_keep_mask, tuple(logits.shape), logits.device)
        check_integer("tokens", tokens)
        check_shape("tokens", tokens, head.shape, logits.device)
        ids = torch.arange(head.shard.width, device=logits.device) + head.shard.start
        kept = torch.where(log_prob_keep_mask.bool() | (ids == tokens.long()[:, None]), logits, -torch.inf)
        log_probs = Head(Logits(kept, vocab)).token_log_probs(tokens).log_probs
        entropy = head.token_log_probs(tokens, entropy=True).entropy if with_entropy else None
    if entropy is not None and not with_entropy_grad:
        entropy = entropy.detach()
    return log_probs[:, None] if len(log_probs) else log_probs, entropy
