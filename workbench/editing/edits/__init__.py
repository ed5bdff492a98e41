"""Edits as values. Each has a `plan` method, which works out its effect and changes nothing."""
