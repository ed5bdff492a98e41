"""Keeps what a model stores about itself true through an edit: sizes, layer counts and configs."""
