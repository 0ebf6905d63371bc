# Long sequences in large batches, for GPUs. Give data.path and data.tokenizer with it.
seq_length: 8192
micro_batch_size: 1
global_batch_size: 512
