"""Keeps the configs of other libraries true, so that `save_pretrained` writes the edited model."""
