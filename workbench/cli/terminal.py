"""Prints text that may have come from a file."""

import re
import sys
from typing import TextIO

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def say(text: str, stream: TextIO | None = None) -> None:
    """Print above any progress bar, with control codes escaped, since a terminal obeys them."""
    from tqdm import tqdm

    stream = stream or sys.stdout
    tqdm.write(_CONTROLS.sub(lambda found: repr(found[0])[1:-1], text), stream)
    stream.flush()
