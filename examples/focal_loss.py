"""A loss of your own. Train on it with ``DistLoss(FocalLoss())``, and prove it exact with:

nemo-distloss check --dp 2 --loss examples.focal_loss.FocalLoss
"""

from nemo_distloss.losses import HeadUse, Loss


def focal(tokens):
    return -((1 - tokens.log_probs.exp()) ** 2) * tokens.log_probs


class FocalLoss(Loss):
    batch_keys = ("labels", "loss_mask")
    head_use = HeadUse("focal")

    def counts(self, batch):
        return {"focal": batch["loss_mask"].sum()}

    def terms(self, batch, output):
        labels = batch["labels"].masked_fill(batch["loss_mask"] == 0, -100)
        return {"focal": output.sum_over_tokens(focal, labels).loss}
