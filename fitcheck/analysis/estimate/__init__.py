"""Will this job fit? From a tape or a formula to a verdict."""
