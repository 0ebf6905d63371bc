# @package _global_
defaults:
  - override /loss: reward
  - override /data: pairs
recipe: reward
