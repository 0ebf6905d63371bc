"""Drop-ins for the log-prob functions of RL frameworks, each with that framework's signature. They need torch alone."""

from nemo_distloss.rl.nemo_rl import from_parallel_logits_to_logprobs, from_parallel_logits_to_logprobs_packed_sequences
from nemo_distloss.rl.slime import calculate_log_probs_and_entropy
from nemo_distloss.rl.verl import linear_cross_entropy

__all__ = [
    "calculate_log_probs_and_entropy",
    "from_parallel_logits_to_logprobs",
    "from_parallel_logits_to_logprobs_packed_sequences",
    "linear_cross_entropy",
]
