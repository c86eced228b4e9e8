"""The null GPU: torch's real CUDA code and allocator, run with no card.

This package also runs inside a user's own Python, where fitcheck is not installed. So it imports only torch and the
standard library, uses relative imports, and keeps to Python 3.10.
"""
