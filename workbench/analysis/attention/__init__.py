"""Finds the attention in a pass, and computes its weights on request."""
