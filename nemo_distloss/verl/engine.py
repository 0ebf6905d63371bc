"""The engine: verl's own, but for what happens between the last hidden states and the log-probs."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import verl
from megatron.core.models.common.language_module.language_module import LanguageModule
from tensordict import TensorDict
from torch import Tensor, nn
from verl.utils.device import get_vendor
from verl.workers.engine import EngineRegistry
from verl.workers.engine.megatron import MegatronEngineWithLMHead

from nemo_distloss._console import say
from nemo_distloss.distributed.collectives import gather_objects
from nemo_distloss.megatron.head.output_layer import UNDER_FSDP
from nemo_distloss.megatron.stacks.model import language_model
from nemo_distloss.verl.batch import Layout, scored_tokens
from nemo_distloss.verl.head import HeldHeads, obstacles_in_model
from nemo_distloss.verl.results import Wanted, per_token_results
from nemo_distloss.verl.top_k import teacher_of
from nemo_distloss.vocab.head.plan import HeadOptions

TESTED_RELEASES = ("0.9.1",)
_ALL_TOKENS = "nemo_distloss.verl.all_tokens"
_REFUSED_SETTINGS = {
    "use_fused_kernels": "it selects verl's own fused head, whose place ours takes",
    "use_megatron_fsdp": UNDER_FSDP,
    "dynamic_context_parallel": "it changes the CP groups from one micro-batch to the next",
}
_LEAST_TEMPERATURE = 1e-8  # which verl puts in place of one that is not positive

if not hasattr(MegatronEngineWithLMHead, "_lm_head_logits_processor"):
    raise ImportError(
        f"the Megatron engine of verl {verl.__version__} has no _lm_head_logits_processor, which nemo_distloss.verl "
        f"overrides. It is tested with verl {', '.join(TESTED_RELEASES)}."
    )


def _refuse(obstacles: list[str]) -> None:
    if obstacles:
        raise ValueError(
            f"nemo_distloss.verl cannot run here: {obstacles[0]}. Change that, or take it out of external_lib."
        )


# verl's own engine is registered without a vendor, and one with a vendor is looked up first.
@EngineRegistry.register("language_model", "megatron", "cuda", vendor=sorted({"nvidia", get_vendor()}))
class FusedHeadEngine(MegatronEngineWithLMHead):
    """Multiplies only the hidden states of unmasked tokens, and never makes all their logits in inference."""

    #: As in ``linear_cross_entropy``.
    head_options = HeadOptions()

    def initialize(self) -> None:
        settings = self.engine_config
        _refuse([f"{name} is set, and {why}" for name, why in _REFUSED_SETTINGS.items() if getattr(settings, name)])
        super().initialize()
        trains_mtp = self.model_config.mtp.enable and self.model_config.mtp.enable_train
        ours = [obstacle for chunk in self.module for obstacle in obstacles_in_model(chunk, trains_mtp)]
        _refuse([obstacle for of_rank in gather_objects(ours, dist.group.WORLD) for obstacle in of_rank])
        libraries = self.model_config.external_lib
        self._scores_all_tokens = _ALL_TOKENS in ([libraries] if isinstance(libraries, str) else libraries or ())
        self._heads: HeldHeads | None = None  # while a micro-batch runs
        say(self._description())

    def _description(self) -> str:
        tokens = "all tokens" if self._scores_all_tokens else "the unmasked tokens"
        line = f"nemo_distloss.verl: the Megatron engine runs the fused head, on {tokens}."
        if verl.__version__ in TESTED_RELEASES:
            return line
        return f"{line} It has not been tested with verl {verl.__version__}, only with {', '.join(TESTED_RELEASES)}."

    def forward_step(self, batch_iter: Iterator[TensorDict], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not language_model(model).post_process:
            return super().forward_step(batch_iter, model, *args, **kwargs)
        vocab_size = self.model_config.hf_config.get_text_config().vocab_size
        self._heads = HeldHeads(model, vocab_size, self.head_options)
        try:
            with self._heads.installed():
                return super().forward_step(batch_iter, model, *args, **kwargs)
        finally:
            self._heads = None

    def _layout(self, batch: TensorDict, data_format: str, model: LanguageModule) -> Layout:
        settings = self.engine_config
        return Layout(
            is_packed=data_format == "thd",
            pads_for_fp8=model.config.fp8 in ("e4m3", "hybrid"),
            bucket=settings.pad_to_length_bucket if settings.pad_to_length else None,
            cp_layout=self._get_context_parallel_layout(model),
            length=batch.get_non_tensor("forced_max_seqlen", None),
        )

    def _lm_head_logits_processor(
        self,
        _: Tensor,
        label: Tensor,
        temperature: Tensor,
        *,
        calculate_sum_pi_squared: bool,
        calculate_entropy: bool,
        distillation_use_topk: bool,
        distillation_only: bool,
        logits_processor_func: Callable[..., Any],
        batch: TensorDict,
        data_format: str,
    ) -> dict[str, Tensor]:
        """``label`` and ``temperature`` are this CP rank's ``[rows, positions]``, and so is each result."""
        assert self._heads is not None
        layout = self._layout(batch, data_format, self._heads.core)
        mask = layout.arranged(scored_tokens(batch, self._scores_all_tokens))
        teacher = teacher_of(batch, layout, logits_processor_func) if distillation_use_topk else None
        wanted = Wanted(not distillation_only, calculate_entropy, calculate_sum_pi_squared, teacher)
        temperature = torch.where(temperature <= 0, _LEAST_TEMPERATURE, temperature)
        return per_token_results(self._heads.take(), label, mask, temperature, wanted)
