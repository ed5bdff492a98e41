"""Time and memory by row: measured on a real model, and predicted for one on the meta device.

1. `step.py` runs one training step, with or without observers.
2. `segments.py` cuts the step into segments, each of which belongs to one row and one phase.
3. `timing.py` and `memory.py` read a clock or one of `allocations.py`'s meters at each cut.
4. `prediction.py` runs the same step on the tensors without values that `simulation.py` makes.
5. `profile.py` adds the segments up by row, and `largest_batch.py` searches for a batch that fits.
"""
