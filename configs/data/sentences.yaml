seq_length: 64
micro_batch_size: 16
global_batch_size: 32
max_validation_samples: 256
