"""Modules whose `forward` has been edited.

An edit is data: a place in the class's own source, and what happens there (`edits.py`). The row
lists its edits in the reserved option `@forward`, so no table or file ever holds code.

`source.py` reads a function's source, and checks it against the code that is running. `syntax.py`
changes one expression, and `methods.py` whole methods. `classes.py` puts those into a subclass,
which becomes the class of that one module.
"""
