"""Explain what a language model did, and measure whether the explanation is true.

The public names are those in `__init__.pyi`. They load on first use, so that importing the
package does not import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
