defaults: [tiny, _self_]
ffn_hidden_size: 128
moe:
  num_experts: 4
  top_k: 2
  capacity_factor: 1.25
  aux_loss: 0.01
  seq_aux_loss: 0.0
  normalize: true
