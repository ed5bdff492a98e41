"""The panels around the grid."""
