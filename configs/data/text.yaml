seq_length: 128
