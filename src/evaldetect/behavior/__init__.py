"""What the model does under each cue: metrics, the signature and the verdict."""
