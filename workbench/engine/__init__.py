"""Reads a module as rows, builds rows into a module, edits a live one, and finds shapes."""
