# @package _global_
defaults:
  - override /model: tiny_bert
  - override /loss: bert
  - override /data: sentences
recipe: bert
