"""The method that is used where none is named. `docs/choosing.md` has the studies behind it."""

from mechattr.core.readouts import Readout
from mechattr.core.site import Site
from mechattr.methods.base import Method
from mechattr.methods.grad_ellm import GradELLM
from mechattr.methods.gradient import AttnLRP
from mechattr.methods.perturbation import Occlusion


def recommended(is_classifier: bool = False, readout: Readout | None = None) -> Method:
    if isinstance(readout, Site):
        # Grad-ELLM sees only attention, and so not what a site takes from its own token.
        return Occlusion()
    return AttnLRP() if is_classifier else GradELLM.recommended()
