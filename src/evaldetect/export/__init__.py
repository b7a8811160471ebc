"""Taking directions and edits to other tools."""
