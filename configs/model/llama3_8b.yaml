family: llama
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
num_query_groups: 8
rotary_base: 500000
init_std: 0.01
