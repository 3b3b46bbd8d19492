"""8-bit floats with a scale for each block."""
