"""The method that is used where none is named. `docs/choosing.md` has the studies behind it."""

from mechattr.core.readouts import Readout
from mechattr.core.site import Site
from mechattr.methods.base import Method
from mechattr.methods.grad_lrp import GradLRP
from mechattr.methods.gradient import AttnLRP
from mechattr.methods.perturbation import Occlusion


def recommended(is_classifier: bool = False, readout: Readout | None = None) -> Method:
    if isinstance(readout, Site):
        # Any gradient is zero where a feature is off.
        return Occlusion()
    return AttnLRP() if is_classifier else GradLRP()
