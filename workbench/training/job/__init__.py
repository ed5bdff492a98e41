"""Training into a folder, which survives a kill and may be shared between processes."""
