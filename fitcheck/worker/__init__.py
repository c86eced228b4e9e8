"""The warm worker: a process that holds the libraries' imports, and forks for each question."""
