"""DPO on a chat model, under TP. Each line of PAIRS is JSON with the texts "prompt", "chosen" and "rejected".

torchrun --nproc-per-node 2 -m examples.dpo HuggingFaceTB/SmolLM2-135M-Instruct PAIRS FOLDER
"""

import sys

import torch

from examples.chat_pairs import read_steps, start
from nemo_distloss.losses import PreferenceLoss
from nemo_distloss.megatron import forward_backward, model_log_probs
from nemo_distloss.models import from_pretrained, save_pretrained

MAX_TOKENS = 8192  # in a micro-batch

source, pairs, folder = sys.argv[1:]
steps = read_steps(pairs, source)
start()
policy = from_pretrained(source)

# The reference is the policy before its first update.
for batch, log_probs in zip(steps, model_log_probs(policy, steps, max_tokens=MAX_TOKENS), strict=True):
    batch["ref_log_probs"] = log_probs

optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-6)
for step, batch in enumerate(steps):
    metrics = forward_backward(policy, [batch], PreferenceLoss(beta=0.1), max_tokens=MAX_TOKENS)
    optimizer.step()
    optimizer.zero_grad()
    if torch.distributed.get_rank() == 0:
        print(f"step {step}: loss {metrics['loss']:.4f}, reward margin {metrics['reward_margin']:.4f}")
save_pretrained(policy, folder)
torch.distributed.destroy_process_group()
