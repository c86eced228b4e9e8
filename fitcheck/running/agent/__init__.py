"""What lives inside the command's own Python processes.

It imports only torch and the standard library, uses relative imports, and keeps to Python 3.10. Any other library is
adapted only once the command itself has imported it.
"""
