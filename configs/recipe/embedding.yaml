# @package _global_
defaults:
  - override /model: tiny_bert
  - override /loss: in_batch
  - override /data: triplets
recipe: embedding
trainer:
  lr: 5.0e-4
  max_steps: 50
