"""A loss of your own. Train on it with ``DistLoss(FocalLoss())``, and prove it exact with:

nemo-distloss check --dp 2 --loss examples.focal_loss.FocalLoss
"""

from nemo_distloss.losses import Loss


class FocalLoss(Loss):
    batch_keys = ("labels", "loss_mask")

    def counts(self, batch):
        return {"focal": batch["loss_mask"].sum()}

    def terms(self, batch, output):
        labels = batch["labels"].masked_fill(batch["loss_mask"] == 0, -100)
        log_p = output.token_log_probs(labels).log_probs  # 0 where ignored
        return {"focal": -((1 - log_p.exp()) ** 2 * log_p).sum()}
