"""From tapes and measurements to answers."""
