"""The layers that LoRA can adapt. The config's schema names them, so this imports nothing."""

#: By Megatron's names, each with the part of a transformer layer that holds it.
LORA_TARGETS = {
    "linear_qkv": "self_attention",
    "linear_proj": "self_attention",
    "linear_fc1": "mlp",
    "linear_fc2": "mlp",
}
