"""Where the memory and the time of one step go."""
