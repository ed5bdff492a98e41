"""Diagnosis, the gradient check and parity."""
