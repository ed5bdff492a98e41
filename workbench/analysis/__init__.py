"""Shapes, captures and drift: what one pass of a model shows."""
