# Every key, its type and its default are in nemo_distloss/runs/config/schema.py, and a loss's keys on the loss itself.
# The files here only differ from those.
defaults:
  - model: tiny
  - loss: masked_token
  - data: text
  - parallel: single
  - trainer: small
  - recipe: gpt
  - _self_

out_dir: runs/${recipe}
