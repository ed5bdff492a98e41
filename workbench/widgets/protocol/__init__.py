"""The one definition of every message and trait that the kernel and the browser exchange.

mypy checks the Python side against these types. `make protocol` translates this package into
extension/src/protocol.ts, docstrings included, and tsc checks the TypeScript side against that.
"""
