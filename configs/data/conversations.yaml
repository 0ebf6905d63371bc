seq_length: 1024
