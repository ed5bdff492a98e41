"""Finds the sizes that are tied to a width, and carries the weights over to their new values."""
