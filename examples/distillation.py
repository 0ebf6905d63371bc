"""Trains a tiny GPT to count upwards, and distils it into one of half the width, which sees no label.

python -m examples.distillation
"""

import torch

from examples.tiny_gpt import LENGTH, VOCABULARY, Trainer, micro_batches, start, tiny_gpt
from nemo_distloss.losses import DistillationLoss, MaskedTokenLoss
from nemo_distloss.megatron import model_hidden_states, model_log_probs

ROWS = 64
STEPS = 100


def counting():
    """From a random number on, in steps of 1 or 2. No model can have a loss below ln 2 = 0.69."""
    starts = torch.randint(VOCABULARY, (ROWS, 1))
    return micro_batches((starts + torch.randint(1, 3, (ROWS, LENGTH + 1)).cumsum(1)).cuda() % VOCABULARY)


def held_out_loss(model):
    return -torch.cat(model_log_probs(model, counting())).mean()


def train():
    teacher = tiny_gpt(hidden_size=64)
    trainer = Trainer(teacher, MaskedTokenLoss(), learning_rate=3e-3)
    for _ in range(STEPS):
        trainer.step(counting())
    print(f"teacher: held-out loss {held_out_loss(teacher):.2f}")

    student = tiny_gpt(hidden_size=32)
    loss = DistillationLoss(teacher_weight=teacher.output_layer.weight, teacher_is_split=True)
    trainer = Trainer(student, loss, learning_rate=1e-2)
    for step in range(STEPS + 1):
        batches = counting()
        for batch, hidden in zip(batches, model_hidden_states(teacher, batches), strict=True):
            batch["teacher_hidden"] = hidden
        metrics = trainer.step(batches)
        if step % 25 == 0:
            print(f"step {step}: divergence {metrics['divergence']:.3f}, held-out loss {held_out_loss(student):.2f}")


if __name__ == "__main__":
    start()
    train()
