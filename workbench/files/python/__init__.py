"""Writes a live module as PyTorch source. The entry points are in `source`."""
