"""Stand-ins for GPU-only packages. Each allocates and saves what the real kernel does, and computes nothing."""
