defaults: [tiny, _self_]
ffn_hidden_size: 128
moe:
  num_experts: 4
  top_k: 2
  capacity_factor: null
  normalize: true
