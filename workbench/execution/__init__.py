"""Runs a model in isolation, with observers and patches."""
