seq_length: 48
micro_batch_size: 16
global_batch_size: 32
validation_fraction: 0.15
