"""Records statistics from a user's own training loop, and stores and reads them as runs."""
