defaults: [llama3_8b, _self_]
rotary_base: 1000000
init_std: 0.02
moe:
  num_experts: 8
  top_k: 2
  capacity_factor: null
  normalize: true
