"""Remembers each model file's input and data, outside it: choosing them is no edit."""

import json
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

from workbench.files.atomic import replacing

FORMAT = 1


def recall(file: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(_place(file).read_bytes())
        if stored["format"] == FORMAT:
            return {name: str(value) for name, value in stored["choice"].items()}
    return {}


def remember(file: Path, choice: Mapping[str, str]) -> None:
    with suppress(OSError):  # A home that cannot be written costs only the remembering.
        _place(file).parent.mkdir(parents=True, exist_ok=True)
        with replacing(_place(file)) as draft:
            draft.write_text(json.dumps({"format": FORMAT, "choice": dict(choice)}))


def _place(file: Path) -> Path:
    return Path(jupyter_data_dir(), "workbench", f"{sha256(bytes(file)).hexdigest()[:32]}.json")
