"""Narrows a model with the help of data, and spreads a cut over its widths. It trains nothing.

A *reader* is a linear layer or a convolution whose inputs are being narrowed.

1. `layers.py` finds the readers in a trace, and `passes.py` intercepts their calls on real data.
2. `calibration.py` sums the Gram matrix of each reader's inputs. A token or a pixel is weighted by
   the gradient that it gets from `outputs.py`, so padding has no weight.
3. `ranking.py` drops units one by one, each time the one that the rest can best make up for.
4. `repair.py` refits the readers with the ridge regression of `regression.py`.

To reach a budget, `groups.py` lists the widths that can be narrowed, `costs.py` predicts the
model's size for any choice of them, and `allocation.py` makes the choice. `budget.py` joins these.
"""
