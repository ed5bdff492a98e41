"""Finds what is wrong with a model: the diagnosis rules, the gradient check and parity."""
