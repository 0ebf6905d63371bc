"""Weights to and from Hugging Face models of the GPT-2, Llama and BERT families. Internal."""
