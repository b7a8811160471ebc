"""The only code that hooks a network: run these tokens, under these edits, and read these."""
