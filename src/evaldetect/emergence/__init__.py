"""Where detectors come from: training watched, contamination, and controlled exposure."""
