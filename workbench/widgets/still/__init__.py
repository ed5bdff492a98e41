"""The still picture that a saved notebook shows in place of a widget."""
