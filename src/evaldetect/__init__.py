"""Find a language model's eval detector, remove it, and test whether the swap goes with it."""

import lazy_loader

# Importing torch takes seconds, so each name in __init__.pyi is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
