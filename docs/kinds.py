"""Writes reference/kinds.md from the registry. Run it with `make reference`."""

from pathlib import Path

import torch

from workbench.catalog.custom import FAMILY
from workbench.catalog.registry import KINDS
from workbench.rows.options import format_value

INTRODUCTION = """# Kinds

A kind is a module class that Workbench can construct from [options](table.md#option-text). This
page is generated from the registry of kinds, with torch {version}. Options without a default are
required, and positional options come in the order shown. [Containers](containers.md) explains the
containers, and the kinds that make children of their own.
"""


def entry(kind):
    options = [
        f"{name}={format_value(kind.defaults[name])}" if name in kind.defaults else name
        for name in kind.options
    ]
    own_words = kind.cls.__module__.startswith("workbench") and vars(kind.cls).get("__doc__")
    meaning = [f"`{kind.torch_name}`" * bool(kind.torch_name), own_words or ""]
    listed = f"`{', '.join(options)}`" * bool(options)
    return f"| `{kind.name}` | {'. '.join(filter(None, meaning))} | {listed} |"


def page():
    parts = [INTRODUCTION.format(version=torch.__version__.rpartition(".")[0])]
    for family in sorted({kind.family for kind in KINDS.values()} - {FAMILY}):
        entries = sorted(entry(kind) for kind in KINDS.values() if kind.family == family)
        table = ["| Kind | Class or meaning | Options |", "|---|---|---|", *entries]
        title = "ONNX" if family == "onnx" else family.title()
        parts.append(f"## {title}\n\n" + "\n".join(table) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    (Path(__file__).parent / "reference" / "kinds.md").write_text(page(), encoding="utf-8")
