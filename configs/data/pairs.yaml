seq_length: 256
