"""Which tokens, heads and neurons compute the detector, and which read it."""
