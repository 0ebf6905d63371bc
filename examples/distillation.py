"""Trains a tiny GPT to count upwards, and distils it into one of half the width, which sees no label.

python -m examples.distillation
"""

import torch

from examples.tiny_gpt import LENGTH, MAX_TOKENS, VOCABULARY, batch_of, start, tiny_gpt
from nemo_distloss.losses import DistillationLoss, MaskedTokenLoss
from nemo_distloss.megatron import forward_backward, model_hidden_states, model_log_probs

ROWS = 64
STEPS = 100


def counting():
    """From a random number on, in steps of 1 or 2. No model can have a loss below ln 2 = 0.69."""
    starts = torch.randint(VOCABULARY, (ROWS, 1))
    return batch_of((starts + torch.randint(1, 3, (ROWS, LENGTH + 1)).cumsum(1)).cuda() % VOCABULARY)


def held_out_loss(model):
    return -model_log_probs(model, [counting()], max_tokens=MAX_TOKENS)[0].mean()


def train_on(batch, model, loss, optimizer):
    metrics = forward_backward(model, [batch], loss, max_tokens=MAX_TOKENS)
    optimizer.step()
    optimizer.zero_grad()
    return metrics


def train():
    teacher = tiny_gpt(hidden_size=64)
    optimizer = torch.optim.Adam(teacher.parameters(), 3e-3)
    for _ in range(STEPS):
        train_on(counting(), teacher, MaskedTokenLoss(), optimizer)
    print(f"teacher: held-out loss {held_out_loss(teacher):.2f}")

    student = tiny_gpt(hidden_size=32)
    loss = DistillationLoss(teacher_weight=teacher)
    optimizer = torch.optim.Adam(student.parameters(), 1e-2)
    for step in range(STEPS + 1):
        batch = counting()
        (batch["teacher_hidden"],) = model_hidden_states(teacher, [batch])
        metrics = train_on(batch, student, loss, optimizer)
        if step % 25 == 0:
            print(f"step {step}: divergence {metrics['divergence']:.3f}, held-out loss {held_out_loss(student):.2f}")


if __name__ == "__main__":
    start()
    train()
