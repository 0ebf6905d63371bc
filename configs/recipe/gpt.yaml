# @package _global_
recipe: gpt
