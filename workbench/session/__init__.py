"""An open model: it commits edits, keeps their history, trains, and emits events."""
