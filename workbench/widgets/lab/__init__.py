"""The kernel's side of the JupyterLab extension: model files, and a notebook's models."""
