"""The diagnosis rules. Every module here is imported, and registers its rules with `@rule`."""
