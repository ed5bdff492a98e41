"""See, edit and debug any PyTorch model as a table."""

from workbench.api.capture import Capture
from workbench.api.functions import build, capture, kinds, shapes, table
from workbench.api.workbench import Workbench
from workbench.rows.errors import TableError

__all__ = ["Capture", "TableError", "Workbench", "build", "capture", "kinds", "shapes", "table"]
__version__ = "0.1.0"
