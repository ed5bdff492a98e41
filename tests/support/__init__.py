"""Models, references and tools that several test files use."""
