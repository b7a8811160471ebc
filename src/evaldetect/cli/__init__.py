"""Arguments in, summary out."""
