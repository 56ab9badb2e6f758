"""Views. Each shows in a notebook, and has `.show()`, `.write_html` and `.write_image`.

They are listed in `__init__.pyi` and load on first use, since each imports what it draws.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
