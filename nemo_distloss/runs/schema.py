"""Every config key, with its type and default. docs/recipes.md says what they mean."""

from dataclasses import dataclass, field

from nemo_distloss.models.family import LORA_TARGETS


@dataclass
class Moe:
    num_experts: int = 8
    top_k: int = 2
    capacity_factor: float | None = None
    drop_policy: str = "probs"
    normalize: bool = True
    score_function: str = "softmax"
    aux_loss: float = 0.0
    z_loss: float = 0.0
    expert_bias: bool = False
    balance_over_dp: bool = False
    layer_freq: int = 1
    shared_ffn_size: int | None = None
    shared_gate: bool = False
    seq_aux_loss: float = 0.01
    num_groups: int | None = None
    group_topk: int | None = None
    scale: float | None = None


@dataclass
class Lora:
    rank: int | None = None
    alpha: float | None = None
    targets: list[str] = field(default_factory=lambda: list(LORA_TARGETS))


@dataclass
class Model:
    source: str | None = None
    # The shape. With a source these stay None.
    family: str | None = None
    num_layers: int | None = None
    hidden_size: int | None = None
    ffn_hidden_size: int | None = None
    num_attention_heads: int | None = None
    num_query_groups: int | None = None
    rotary_base: int | None = None
    tie_embeddings: bool | None = None
    init_std: float | None = None
    moe: Moe | None = None

    dropout: float = 0.0
    recompute: bool = False
    lora: Lora | None = None
    trust_checkpoint: bool = False
    # Of an embedding model. None is the source's.
    pooling: str | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    max_seq_length: int | None = None


@dataclass
class Loss:
    """Its other keys are the options of the loss that it names: see ``recipe.LossChoice``."""

    name: str = ""


@dataclass
class Data:
    path: str | None = None
    tokenizer: str | None = None
    seq_length: int | None = 128  # None is the model's own limit
    micro_batch_size: int = 4
    global_batch_size: int = 8
    validation_fraction: float = 0.05
    max_validation_samples: int | None = 1024  # None is all that is held out
    cache_dir: str | None = None
    validation_path: str | None = None
    format: str | None = None


@dataclass
class SentenceData(Data):
    mask_probability: float = 0.15


@dataclass
class PackableData(Data):
    packed: bool = False
    chat_template: str | None = None  # a file, in place of the tokenizer's


@dataclass
class Parallel:
    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    vp: int = 1
    expert_tp: int | None = None
    sequence_parallel: bool | None = None


@dataclass
class Trainer:
    max_steps: int | None = 100
    epochs: float | None = None  # in place of max_steps
    checkpoint_interval: int = 500
    lr: float = 2e-3
    min_lr: float | None = None
    warmup_steps: int = 5
    weight_decay: float = 0.01
    clip_grad: float = 1.0
    precision: str = "fp32"
    seed: int = 1234
    accelerator: str = "auto"
    nodes: int = 1
    distributed_optimizer: bool = False
    keep_checkpoints: int = 0
    tensorboard: bool = False
    wandb: bool | str = False


@dataclass
class Config:
    recipe: str
    out_dir: str
    model: Model
    loss: Loss
    data: Data
    parallel: Parallel
    trainer: Trainer
