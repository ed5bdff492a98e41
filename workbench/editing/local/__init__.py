"""Makes an edit of a large model cost what it touches.

Reading and tracing 10,000 rows takes seconds. So a session keeps a `ModelIndex` of the rows and
shapes, which it checks against the live model before each use, and works on a few rows of it:

1. `row_facts.py` notes from a full trace what each row gets and gives, and how far its ties reach.
2. `windows.py` chooses the siblings around an edit that nothing else in the model depends on.
   `callers.py` reads from a hand-written `forward` above them whether it does.
3. `submodel.py` makes a small model of those, with `stand_ins.py` and `graphs.py` for their
   ancestors, and `calls.py` for their arguments. The edit is planned on that by the usual code, and
   `confinement.py` checks that it has stayed inside.
4. `changes.py` finds the windows that a step's writes have changed, for an edit, an undo or a redo.
5. `update.py` reads and traces only those, and splices them into the index. `failures.py` does the
   same for a pass that now stops there, or goes on from there.
6. Below a `forward` that may read the edited rows, `confirmation.py` runs that, without its layers.

Whatever cannot be sure of its result raises `OutsideSubmodel`, and the whole model is used instead.
"""
