"""Train and run streaming speech models in JAX.

`__init__.pyi` lists the public names. Each is imported on first use, so that `unistream --help`
does not wait for JAX, nor inference for the training libraries.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
