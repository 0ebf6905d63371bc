family: llama
num_layers: 4
hidden_size: 128
ffn_hidden_size: 256
num_attention_heads: 4
