"""Figures, pages and progress bars. Takes data frames, never results."""
