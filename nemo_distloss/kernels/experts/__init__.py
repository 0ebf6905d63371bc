"""The activation, the permutation and the small GEMMs of an MoE layer's experts."""
