# @package _global_
recipe: gpt
out_dir: runs/gpt
