"""Other tools' files as job options. One module a tool; each applies that tool's own defaults."""
