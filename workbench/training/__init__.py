"""Data, in the forms that users hold it."""
