"""Every config key, with its type, default and meaning. A preset may change a default."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from nemo_distloss.models.lora_targets import LORA_TARGETS


@dataclass
class Moe:
    """The keys of ``model.moe``."""

    num_experts: int = 8
    """The number of experts in each MoE layer."""
    top_k: int = 2
    """The number of experts that each token is sent to."""
    capacity_factor: float | None = None
    """An expert takes at most this many times its even share of a rank's tokens. ``null`` drops no token."""
    drop_policy: str = "probs"
    """Which tokens a full expert drops: those with the lowest ``probs``, or the last by ``position``."""
    normalize: bool = True
    """Make each token's ``top_k`` weights add up to 1."""
    score_function: str = "softmax"
    """How the router's logits become scores: ``softmax``, ``sigmoid`` or ``sqrtsoftplus``."""
    aux_loss: float = 0.0
    """The weight of the balance loss over each micro-batch."""
    z_loss: float = 0.0
    """The weight of the router's z-loss."""
    expert_bias: bool = False
    """Balance the load with a bias on each expert's score, as DeepSeek-V3 does. It needs sigmoid scores."""
    balance_over_dp: bool = False
    """Take ``aux_loss`` and the z-loss over the micro-batches of all DP ranks together."""
    layer_freq: int = 1
    """One layer in this many has experts."""
    shared_ffn_size: int | None = None
    """The width of a shared expert, which every token passes through. ``null`` means that there is none."""
    shared_gate: bool = False
    """Multiply the shared expert's output by a learnt sigmoid gate."""
    seq_aux_loss: float = 0.01
    """The weight of the balance loss over each sequence. It is 0 if you give ``aux_loss`` or ``balance_over_dp``."""
    num_groups: int | None = None
    """Cut the experts into this many groups, for group-limited routing."""
    group_topk: int | None = None
    """The number of groups from which each token may choose."""
    scale: float | None = None
    """A factor on the routing weights."""


@dataclass
class Lora:
    """The keys of ``model.lora``, for fine-tuning a GPT."""

    rank: int | None = None
    """The rank of the adapters. Giving it switches LoRA on."""
    alpha: float | None = None
    """An adapter's output is multiplied by ``alpha / rank``. The default is the rank."""
    targets: list[str] = field(default_factory=lambda: list(LORA_TARGETS))
    """The linear layers that get adapters, by Megatron's names. The default is all four of attention and the MLP."""


@dataclass
class Model:
    """The keys of ``model``. A ``source`` decides those from ``family`` to ``moe``, so it takes none of them."""

    source: str | None = None
    """What to start from: a Hugging Face model, a NeMo checkpoint or a run's ``out_dir``."""
    teacher: str | None = None
    """What ``recipe=distill`` learns from. It takes what ``source`` takes, and needs the student's token ids."""
    family: str | None = None
    """The architecture: ``llama``, ``mistral``, ``qwen2``, ``qwen3``, ``gpt2`` or ``bert``."""
    num_layers: int | None = None
    """The number of transformer layers."""
    hidden_size: int | None = None
    """The width of the hidden states."""
    ffn_hidden_size: int | None = None
    """The inner width of an MLP, or of an expert."""
    num_attention_heads: int | None = None
    """The number of query heads."""
    num_query_groups: int | None = None
    """The number of key and value heads. The default is one for each query head."""
    rotary_base: int | None = None
    """The base of the rotary position embeddings."""
    tie_embeddings: bool | None = None
    """Use the input embeddings as the output layer's weight. The default is the family's."""
    init_std: float | None = None
    """The standard deviation of the first weights. The default is 0.02."""
    moe: Moe | None = None
    """The experts. ``null`` is a dense model."""
    dropout: float = 0.0
    """The dropout rate of the hidden states and of attention."""
    recompute: bool = False
    """Recompute each layer's activations in backward, to save memory."""
    lora: Lora | None = None
    """The adapters. ``null`` trains all weights."""
    trust_checkpoint: bool = False
    """Let a checkpoint run code when it is loaded."""
    pooling: str | None = None
    """How an embedding model pools its tokens. This and the next three keys default to the source's."""
    query_prompt: str | None = None
    """The text that an embedding model puts before each query."""
    document_prompt: str | None = None
    """The text that an embedding model puts before each document."""
    max_seq_length: int | None = None
    """The most tokens that an embedding model reads of a text."""


@dataclass
class Loss:
    """The other keys of ``loss`` are the options of the loss that it names, and those of the fused head."""

    name: str = ""
    """The loss, which ``loss=NAME`` sets too. The default is the recipe's first."""


@dataclass
class Data:
    """The keys of ``data``. Batch sizes count the conversations, pairs or triplets that a recipe reads."""

    path: str | None = None
    """A file, a folder or a glob to train on. The default is the recipe's built-in data."""
    tokenizer: str | None = None
    """``bytes``, ``words``, or any Hugging Face tokenizer. The default is the source's, or else the recipe's."""
    seq_length: int | None = 128
    """The most tokens in a sequence. ``null`` is the model's own limit."""
    micro_batch_size: int = 4
    """The samples that one rank runs at a time."""
    global_batch_size: int = 8
    """The samples of one step, over all DP ranks."""
    validation_fraction: float = 0.05
    """The share of ``path`` that is held out, if there is no ``validation_path``."""
    max_validation_samples: int | None = 1024
    """The most samples to validate on. ``null`` is all, which is the default with a ``validation_path``."""
    cache_dir: str | None = None
    """Where the tokens are cached. The default is under ``~/.cache/nemo_distloss``."""
    validation_path: str | None = None
    """The files to validate on. The default is the validation split of ``path``, if it has one."""
    format: str | None = None
    """``json``, ``jsonl``, ``parquet``, ``csv``, ``tsv`` or ``text``. The default follows each file's name."""


@dataclass
class SentenceData(Data):
    """The further key of ``data`` for ``bert``."""

    mask_probability: float = 0.15
    """The share of the tokens that the model must predict."""


@dataclass
class PackableData(Data):
    """The further keys of ``data`` for conversations and for pairs."""

    packed: bool = False
    """Put each micro-batch into one row, without padding."""
    chat_template: str | None = None
    """A file with a chat template, to use in place of the tokenizer's."""


@dataclass
class Parallel:
    """The keys of ``parallel``. A run takes ``dp * tp * pp * cp`` ranks."""

    dp: int = 1
    """The data-parallel size."""
    tp: int = 1
    """The tensor-parallel size."""
    pp: int = 1
    """The number of pipeline stages."""
    cp: int = 1
    """The context-parallel size."""
    ep: int = 1
    """The expert-parallel size. It takes no further ranks."""
    vp: int = 1
    """The number of interleaved virtual stages on each pipeline rank."""
    expert_tp: int | None = None
    """The tensor-parallel size of the experts. The default is ``tp``, or 1 if ``ep`` needs those ranks."""
    sequence_parallel: bool | None = None
    """Split the activations over TP by position. It is on by default for experts, and the encoders have none."""


@dataclass
class Trainer:
    """The keys of ``trainer``."""

    max_steps: int | None = 100
    """The number of steps to train for."""
    epochs: float | None = None
    """The passes over the data, in place of ``max_steps``. It is 1 with a ``model.source`` and a ``data.path``."""
    checkpoint_interval: int = 500
    """Save and validate after this many steps."""
    lr: float = 2e-3
    """The peak learning rate. With a ``model.source``, the default is a lower one for the recipe."""
    min_lr: float | None = None
    """The rate at the end of a cosine decay. ``null`` keeps the rate constant."""
    warmup_steps: int = 5
    """The steps over which the learning rate rises to its peak."""
    weight_decay: float = 0.01
    """Adam's decoupled weight decay."""
    clip_grad: float = 1.0
    """The largest norm of the gradient. 0 switches clipping off."""
    precision: str = "fp32"
    """``fp32`` or ``bf16``. The default is ``bf16`` on a GPU that has it, and a run that has begun keeps its own."""
    seed: int = 1234
    """Decides the first weights, the order of the samples and the dropout."""
    accelerator: str = "auto"
    """``gpu``, ``cpu``, or ``auto`` for a GPU if there is one."""
    nodes: int = 1
    """The number of machines."""
    distributed_optimizer: bool = False
    """Shard the optimizer's state over DP, and overlap its collectives. It needs a GPU."""
    keep_checkpoints: int = 0
    """The number of checkpoints to keep beside the last one."""
    tensorboard: bool = False
    """Also log to TensorBoard, in the run's folder."""
    wandb: bool | str = False
    """Also log to Weights & Biases. A text names the project."""


@dataclass
class Config:
    """A whole config."""

    definition: ClassVar[Any]  # the ``Recipe``, which ``compose.schema_of`` sets on its subclass

    recipe: str
    """What to train: ``gpt``, ``moe``, ``bert``, ``embedding``, ``sft``, ``dpo``, ``reward`` or ``distill``."""
    out_dir: str
    """The run's folder. A run that has begun there is resumed."""
    model: Model
    loss: Loss
    data: Data
    parallel: Parallel
    trainer: Trainer
