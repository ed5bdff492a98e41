"""Follows a model while it trains: hooks, cheap statistics and a bounded history."""
