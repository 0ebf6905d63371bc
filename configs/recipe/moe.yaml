# @package _global_
defaults:
  - override /model: moe_top2
recipe: moe
