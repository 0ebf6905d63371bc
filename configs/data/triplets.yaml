seq_length: null  # records stay whole, up to the model's own limit
micro_batch_size: 16
global_batch_size: 32
validation_fraction: 0.15
