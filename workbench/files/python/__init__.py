"""Writes a live module as PyTorch source. `source` is the way in, and `syntax` lays code out."""
