"""The kernel's side of the grid."""
