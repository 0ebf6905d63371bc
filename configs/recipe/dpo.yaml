# @package _global_
defaults:
  - override /loss: dpo
  - override /data: pairs
recipe: dpo
