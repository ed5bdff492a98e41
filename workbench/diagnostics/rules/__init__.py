"""The rules of a diagnosis. Each takes evidence and yields findings."""
