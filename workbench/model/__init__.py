"""Reads a module into a tree of rows, and builds a module from one.

`read.py` does the first. For the second, `spec.py` turns any accepted input into rows, `resolve.py`
checks and normalises them, and `build.py` makes the modules.
"""
