"""The row tree, option text, DataFrames in and out, and edits as pure functions."""
