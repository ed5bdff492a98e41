"""Data, optimisers and the loop: in the caller's thread, in its own, or as a job."""
