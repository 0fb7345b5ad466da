"""CycleCodec, a 600 bit/s codec that separates content from speaker.

`__init__.pyi` lists its public names, which are imported on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
