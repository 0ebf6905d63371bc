"""What depends on a release of Megatron-Core, or on the training loop of Megatron-LM or Megatron-Bridge."""
