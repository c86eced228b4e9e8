"""The closed-form estimate for dense decoders. Plain Python."""
