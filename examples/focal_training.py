"""Trains NeMo's Llama 3 recipe, shrunk to fit a CPU, on a loss of your own.

python -m examples.focal_training
"""

from nemo_distloss.recipes.factories import distloss_cpu

# isort: split
import fiddle
import nemo_run as run

from examples.focal_loss import FocalLoss
from nemo_distloss import DistLoss


def small_recipe():
    recipe = distloss_cpu("llama3_8b")
    sizes = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 64, "num_attention_heads": 8, "seq_length": 64}
    fiddle.assign(recipe.model.config, **sizes)
    fiddle.assign(recipe.data, seq_length=64, global_batch_size=4)
    fiddle.assign(recipe.trainer, max_steps=4, val_check_interval=4, limit_val_batches=1)
    recipe.trainer.callbacks.append(run.Config(DistLoss, run.Config(FocalLoss)))
    recipe.log.name = "focal"
    recipe.resume = None  # NeMo would go on from whichever run last had that name
    return recipe


if __name__ == "__main__":
    fiddle.build(small_recipe())()
