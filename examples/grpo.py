"""Teaches a tiny GPT to count upwards, by GRPO on its own samples.

python -m examples.grpo
"""

import torch

from examples.tiny_gpt import LENGTH, MAX_TOKENS, VOCABULARY, batch_of, start, tiny_gpt
from nemo_distloss.losses import PolicyLoss
from nemo_distloss.megatron import forward_backward, model_log_probs

GROUP = 16  # samples for each prompt
ROLLOUTS = 30
UPDATES = 2  # on each rollout; from the second on, the ratio is not 1


@torch.no_grad()
def sample(model, prompts):
    """Each prompt is one token. A real run has a rollout engine for this."""
    sequences = prompts[:, None].repeat(1, LENGTH + 1)
    positions = torch.arange(LENGTH, device=prompts.device).expand(len(prompts), -1)
    for position in range(LENGTH):
        logits = model(sequences[:, :-1], positions, attention_mask=None)[:, position]
        sequences[:, position + 1] = logits.softmax(-1).multinomial(1)[:, 0]
    return sequences


def rewards_of(sequences):
    """The share of tokens that are one more than the token before."""
    return (sequences.diff() % VOCABULARY == 1).float().mean(1)


def advantages_of(rewards):
    groups = rewards.view(-1, GROUP)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).flatten()


def train():
    policy = tiny_gpt(hidden_size=64)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    loss = PolicyLoss(average="sequence")
    prompts = torch.arange(VOCABULARY).repeat_interleave(GROUP).cuda()
    for rollout in range(ROLLOUTS + 1):
        sequences = sample(policy, prompts)
        rewards = rewards_of(sequences)
        batch = batch_of(sequences) | {"advantages": advantages_of(rewards)}
        (batch["old_log_probs"],) = model_log_probs(policy, [batch], max_tokens=MAX_TOKENS)
        for _ in range(UPDATES):
            metrics = forward_backward(policy, [batch], loss, max_tokens=MAX_TOKENS)
            optimizer.step()
            optimizer.zero_grad()
        if rollout % 10 == 0:  # a group whose rewards are all equal has no advantage, and is skipped
            reported = f"clipped {metrics.get('clipped', 0):.2f}, skipped {metrics['skipped_tokens']:.2f}"
            print(f"rollout {rollout}: reward {rewards.mean():.2f}, {reported}")


if __name__ == "__main__":
    start()
    train()
