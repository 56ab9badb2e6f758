"""A model with its edits and its budget: what every pass is run on."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from jaxtyping import Int
from torch import Tensor

from mechattr.adapters.adapter import Adapter, Probe, Usage, why_not
from mechattr.core.address import Layout
from mechattr.core.edges import Rerouting, Wiring, has_circuit
from mechattr.core.edits import NO_EDITS, Capability, Intervention, Reach
from mechattr.core.example import Example
from mechattr.core.site import NEURONS, AllBut, Site
from mechattr.support.errors import MechattrError
from mechattr.text.prompts import Processor

_LEAVE_ACTIVATIONS_WHOLE = (Capability.UNWRAPPED, Capability.FUSED, Capability.CHECKPOINTS)


class ModelState:
    long_from = 256
    """The tokens from which attention is fused. Below that, it saves nothing."""

    def __init__(
        self,
        adapter: Adapter,
        probes: Mapping[Capability, Probe],
        batch_size: int | None = None,
        memory: int | None = None,
    ) -> None:
        self.adapter, self.probes = adapter, probes
        self.batch_size, self.memory = batch_size, memory
        self.intervention = NO_EDITS
        self._least_reach = Reach.POSITION
        self._withheld = frozenset[Capability]()
        self.sweeps_circuits = False
        """Whether batches need room for circuits that a sweep adds to the model's own edits."""
        self.sweeps_features = 0
        """Likewise for this many of a dictionary's features at each position."""

    @property
    def layout(self) -> Layout:
        return self.adapter.layout

    @property
    def processor(self) -> Processor:
        return self.adapter.processor

    @property
    def is_classifier(self) -> bool:
        return self.adapter.is_classifier

    @property
    def is_causal(self) -> bool:
        return self.adapter.is_causal

    @property
    def has_encoder(self) -> bool:
        return self.adapter.has_encoder

    def require_one_stack(self, who: str) -> None:
        if self.has_encoder:
            raise MechattrError(
                f"{who} follows one stack of layers, and this model is an encoder-decoder. Use "
                "GradELLM, Attention, a gradient or perturbation method, or patching."
            )

    def require_one_reader(self, who: str) -> None:
        if getattr(self.adapter.hooked, "pools_by_mean", False):
            raise MechattrError(
                f"{who} follows the attention of the position that is read, and this classifier "
                "averages all of them. Use AttnLRP, another gradient method, or Occlusion."
            )

    @property
    def device(self) -> torch.device:
        """That of the embeddings, if the model is split over several."""
        return self.adapter.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.adapter.embedding.dtype

    @property
    def original(self) -> Any:
        """The Hugging Face model inside, or the hooked one if there is none."""
        return self.adapter.original

    @property
    def weights(self) -> list[torch.nn.Parameter]:
        return self.adapter.weights

    @property
    def usage(self) -> Usage:
        return self.adapter.usage

    def has_user_hooks(self) -> bool:
        return self.adapter.has_user_hooks()

    def user_hooks(self) -> list[tuple[str, Any]]:
        """Each that was added to `model.hooked`, with the name of the module that it is on."""
        return self.adapter.user_hooks()

    def with_edits(self, intervention: Intervention) -> Self:
        """The same model and budget, under these edits in place of its own."""
        model = copy.copy(self)
        model.intervention = intervention
        return model

    def reaching(self, reach: Reach) -> Self:
        """A copy that takes only the shortcuts that are safe under an edit of this reach."""
        model = copy.copy(self)
        model._least_reach = max(reach, self._least_reach)
        return model

    def without(self, shortcut: Capability) -> Self:
        model = copy.copy(self)
        model._withheld = self._withheld | {shortcut}
        return model

    def with_room_for(self, features: int) -> Self:
        model = copy.copy(self)
        model.sweeps_features = features
        return model

    def require_fit(self, intervention: Intervention) -> None:
        """Raise unless the model has every point that the edits name, and they can act there."""
        for edit in intervention.edits:
            if isinstance(edit.site, Rerouting):
                edit.site.graph.require_same(self.wiring().graph)
            if isinstance(edit.site, Site):
                self.require_neurons(edit.site)
            for name in edit.site.names(self.adapter.layout).values():
                if edit.require is not None:
                    edit.require(name)

    def require_neurons(self, site: Site) -> None:
        """Raise if the site names some, and the model has none there."""
        sites = site.spared if isinstance(site, AllBut) else [site]
        names_some = any(one.features or one.basis for one in sites) and site.kind in NEURONS
        if names_some and (reason := self.lacks(Capability.NEURONS)):
            raise MechattrError(
                f"This model has no neurons at {site.kind!r}, as {reason}. Use 'mlp_out'."
            )

    def joins_the_stream_as_it_is(self, kind: str, layer: int) -> bool:
        return self.adapter.joins_the_stream_as_it_is(kind, layer)

    def features_in(self, intervention: Intervention) -> int:
        """The most features of a dictionary that one of these edits holds at a position."""
        sites = (edit.site for edit in intervention.edits if isinstance(edit.site, Site))
        sparse = (site for site in sites if site.is_sparse)
        layout = self.adapter.layout
        return max((len(site.features or ()) or site.width(layout) for site in sparse), default=0)

    def wiring(self) -> Wiring:
        if reason := self.lacks(Capability.EDGES):
            raise MechattrError(
                f"This model has no edges between its heads and MLPs, as {reason}. Use "
                "ma.activation_patching or ma.head_game on it."
            )
        with self.adapter.lock:
            return self.adapter.wiring()

    @property
    def has_circuit(self) -> bool:
        return has_circuit(self.intervention)

    @property
    def reach(self) -> Reach:
        if self.adapter.has_user_hooks():
            return Reach.BATCH
        return max(self._least_reach, self.intervention.reach)

    def allows(self, shortcut: Capability) -> bool:
        return shortcut not in self._withheld and self.why_not(shortcut) is None

    def why_not(self, shortcut: Capability) -> str | None:
        if self.adapter.has_user_hooks():
            return "hooks were added to model.hooked, and they may look at anything"
        looks_across = max(self._least_reach, self.intervention.reach) > Reach.POSITION
        if looks_across and shortcut not in _LEAVE_ACTIVATIONS_WHOLE:
            return "an edit may look across positions; if it does not, give it pointwise=True"
        if shortcut in (Capability.LAYERS, Capability.CHECKPOINTS) and self.has_circuit:
            return "a circuit's edges come from the blocks below"
        return self.lacks(shortcut)

    def lacks(self, capability: Capability) -> str | None:
        """Why the model itself does not have it, whatever the edits."""
        return why_not(self.adapter, capability, self.probes)

    def stop(self, example: Example, last_read: int | None = None) -> int:
        """How many of its tokens to feed, by default in order to read every target."""
        if self.adapter.is_classifier or not self.allows(Capability.PADDING):
            return self.processor.input_length(example)
        stop = len(example.tokens) - 1 if last_read is None else last_read + 1
        return max(stop, example.n_prompt) if self.has_encoder else stop

    def fed_positions(self, example: Example, site: Site) -> Int[Tensor, "pos"]:
        """Those of the site's positions that have an activation."""
        positions = site.position_indices(example)
        return positions[positions < self.processor.input_length(example)]

    def origin(self) -> dict[str, Any]:
        """The model and the edits, as a result records them."""
        return {**self.adapter.about, "edits": [edit.record() for edit in self.intervention.edits]}
