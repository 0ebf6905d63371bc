# @package _global_
defaults:
  - override /loss: distillation
  - override /data: conversations
recipe: distill
