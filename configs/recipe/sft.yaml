# @package _global_
defaults:
  - override /data: conversations
recipe: sft
