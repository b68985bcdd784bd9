"""Rewrite TensorFlow GraphDefs and SavedModels without the code that made them.

`__init__.pyi` lists the public names. Each is imported on first use, so a command starts at once.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
