"""Edits what a `forward` computes itself, by making it call a new child there.

For `bench.replace(":relu", "gelu")`:

1. `locate.py` finds the operation's expression in the source, and `targets.py` checks that nothing
   else runs there.
2. `probe.py` makes a trial edit that only passes values on. Its trace shows what the operands are,
   and that an edit in that place has the one effect that is meant.
3. `aliases.py` tells from the traces whether writes in place must be guarded against, or kept.
4. `stage.py` gives the owner its new class and child, and checks the result with another pass.

`sizes.py` changes a number in the same way, for a width edit. `model/forward/` makes the classes.
"""
