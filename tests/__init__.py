"""Importing the tests makes the package check its jaxtyping shapes on every call."""

from jaxtyping import install_import_hook

from tests import shapes

install_import_hook("mechattr", f"{shapes.__name__}.checked")
