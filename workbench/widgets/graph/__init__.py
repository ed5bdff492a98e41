"""The kernel's side of the Graph tab."""
