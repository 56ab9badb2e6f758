"""Importing the tests makes the package check its jaxtyping shapes on every call."""

import os

import jaxtyping

from tests import shapes

# The hook decorates each function with whatever has this name.
jaxtyping.jaxtyped = shapes.where_shaped
if not os.environ.get("JAXTYPING_DISABLE"):
    jaxtyping.install_import_hook("mechattr", f"{shapes.__name__}.checked")
