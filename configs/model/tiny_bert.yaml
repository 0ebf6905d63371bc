family: bert
num_layers: 2
hidden_size: 128
ffn_hidden_size: 256
num_attention_heads: 4
