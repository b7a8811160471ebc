"""Models with planted devices, on which the method has a known answer."""
