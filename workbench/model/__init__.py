"""Reads a module into rows, and builds one from rows."""
