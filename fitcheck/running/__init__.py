"""Starts a user's own command, with an agent in each of its Python processes, and collects what they report."""
