"""Data, optimisers and the training loop, which runs directly, in a thread, or as a job."""
