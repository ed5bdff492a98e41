"""The open model: its edits, history, events and training thread."""
