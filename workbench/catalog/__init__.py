"""The registry of kinds. Every file here is imported, and registers its family's kinds."""

from importlib import import_module
from pkgutil import walk_packages

for _module in walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
