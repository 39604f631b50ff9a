"""Newton methods for convolutional networks, in JAX.

The public names are listed in `__init__.pyi`. Each loads on first use, so that `simplenn --help`
and `configure` run before JAX starts.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
