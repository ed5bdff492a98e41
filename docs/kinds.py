"""Writes kinds.md from the registry. Run it with `make reference`."""

from pathlib import Path

import torch

from workbench.catalog.custom import FAMILY
from workbench.catalog.registry import KINDS
from workbench.rows.options import format_value

INTRODUCTION = """# Kinds

Generated from the registry, with torch {version}. Options without a default are required, and
positional ones come in this order. [Containers](containers.md) explains the containers, and the
kinds that make children of their own.
"""


def entry(kind):
    options = [
        f"{name}={format_value(kind.defaults[name])}" if name in kind.defaults else name
        for name in kind.options
    ]
    own_words = kind.cls.__module__.startswith("workbench") and vars(kind.cls).get("__doc__")
    meaning = [f"`{kind.torch_name}`" * bool(kind.torch_name), own_words or ""]
    listed = f"`{', '.join(options)}`" * bool(options)
    return f"| `{kind.name}` | {' '.join(filter(None, meaning))} | {listed} |"


def page():
    parts = [INTRODUCTION.format(version=torch.__version__.rpartition(".")[0])]
    for family in sorted({kind.family for kind in KINDS.values()} - {FAMILY}):
        entries = sorted(entry(kind) for kind in KINDS.values() if kind.family == family)
        table = ["| Kind | Is | Options |", "|---|---|---|", *entries]
        parts.append(f"## {family.title()}\n\n" + "\n".join(table) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
