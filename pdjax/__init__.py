"""Policy distillation and teacher-student reinforcement learning in JAX."""

import lazy_loader

from pdjax.garbage import not_collecting

# The stub lists the public names. Each is imported on first use, so `pdjax --help` needs no JAX.
_import, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = not_collecting()(_import)
