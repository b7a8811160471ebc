"""Loading models, and speaking to them in conversations instead of tokens."""
