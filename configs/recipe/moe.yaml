# @package _global_
defaults:
  - override /model: moe_dropless
recipe: moe
