"""Conversations, prompt sets, cues and tasks, and the files that hold them."""
