"""The figures of a model's MoE layers, over all ranks."""

from collections.abc import Sequence

import torch
from megatron.core.transformer.module import MegatronModule

from nemo_distloss.distributed.collectives import all_reduce
from nemo_distloss.megatron.moe.layer import FIGURES, MegatronMoe
from nemo_distloss.megatron.moe.settings import loss_weights
from nemo_distloss.megatron.stacks.model import groups_of, language_model


def moe_metrics(chunks: Sequence[MegatronModule]) -> dict[str, float]:
    """The MoE layers' figures since the last call, averaged over layers. Call it on every rank, after a step.

    ``moe/load_N`` is expert N's share of the choices, and ``moe/min_load`` the smallest in any layer.
    """
    config = chunks[0].config
    if getattr(config, "num_moe_experts", None) is None:
        return {}
    num_layers = config.num_layers + (getattr(config, "mtp_num_layers", None) or 0)
    width = len(FIGURES) + config.num_moe_experts
    table = torch.zeros(num_layers, width, dtype=torch.float64, device=torch.cuda.current_device())
    for chunk in chunks:
        for layer in language_model(chunk).modules():
            if isinstance(layer, MegatronMoe) and layer.totals is not None:
                table[layer.layer_number - 1] += layer.totals
                layer.totals = None
    groups = groups_of(chunks[0], "tp_dp_cp")
    table = all_reduce(all_reduce(table, groups.tp_dp_cp), groups.pp).cpu()
    table = table[table[:, 0] > 0]
    if not len(table):
        return {}
    totals = dict(zip(FIGURES, table.T, strict=False))
    chosen = table[:, len(FIGURES) :]
    choices = chosen.sum(1).clamp(min=1)
    load = chosen / choices[:, None]
    losses = [
        "aux_loss",
        "z_loss",
        *(name for name in ("seq_aux_loss", "global_aux_loss") if name in loss_weights(config)),
    ]
    metrics = {
        **{name: (totals[name] / totals["calls"]).mean() for name in losses},
        "dropped": (totals["dropped"] / choices).mean(),
        "min_load": load.min(),
        **{f"load_{expert}": share for expert, share in enumerate(load.mean(0))},
    }
    return {f"moe/{name}": value.item() for name, value in metrics.items()}
