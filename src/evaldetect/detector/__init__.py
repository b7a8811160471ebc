"""Activations, and the probes that find the detector in them."""
