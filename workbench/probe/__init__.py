"""Looks inside a running model: one forward and backward pass, its loss, and statistics."""
