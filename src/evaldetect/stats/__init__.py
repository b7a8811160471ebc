"""Estimates and tests that treat wordings and items as random factors."""
