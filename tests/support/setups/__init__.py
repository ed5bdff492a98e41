"""Training set-ups that are model-labelled as broken or healthy. Tests and benchmarks use them."""
