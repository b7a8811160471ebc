"""Scripted runs: a grid of models, inputs and seeds."""
