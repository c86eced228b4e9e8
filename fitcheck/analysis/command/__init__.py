"""`fitcheck run`: from a user's own command to a verdict."""
