"""What a model can do is probed against its plain pass, once. Its config says the rest."""

import weakref
from collections.abc import Callable, Mapping

import torch
from torch import nn

from mechattr.adapters.adapter import Adapter
from mechattr.core.intervention import Capability

Probe = Callable[[Adapter], str | None]
"""Gives the reason why a model lacks a capability, or None."""

_CAUSAL_ONLY = (Capability.UNEMBEDDING, Capability.PREFIX, Capability.ONE_BACKWARD)
_CHANGE_THE_LENGTH = (Capability.PADDING, Capability.PREFIX, Capability.ONE_BACKWARD)
# By model, since several adapters may wrap one.
_FOUND: weakref.WeakKeyDictionary[nn.Module, dict[Capability, str | None]] = (
    weakref.WeakKeyDictionary()
)


def why_not(
    adapter: Adapter, capability: Capability, probes: Mapping[Capability, Probe]
) -> str | None:
    """None if the model has the capability. Under a user's hooks a trial would show nothing."""
    with adapter.lock:
        found = _FOUND.setdefault(adapter.hooked, {})
        if capability not in found:
            reason = _by_config(adapter, capability)
            if adapter.has_user_hooks():
                return reason
            found[capability] = reason or _probed(adapter, probes[capability])
        return found[capability]


def _by_config(adapter: Adapter, capability: Capability) -> str | None:
    """What a few tokens would not show."""
    if adapter.is_classifier and capability in _CAUSAL_ONLY:
        return "a classifier reads the whole text at once"
    if adapter.is_classifier and capability is Capability.EDGES:
        if adapter.is_causal:
            return "circuits are found for a language model's logits"
        return "a classifier norms its stream after every step, so the stream is no sum"
    if capability in _CHANGE_THE_LENGTH and _rotary_depends_on_length(adapter):
        return "its rotary embedding depends on the length of the pass"
    if capability is Capability.NEURONS and adapter.layout.n_experts:
        return "its MLPs are mixtures of experts"
    return None


def _rotary_depends_on_length(adapter: Adapter) -> bool:
    # The settings are nested where they differ by layer.
    settings = repr(getattr(adapter.config, "rope_parameters", None))
    return "'dynamic'" in settings or "'longrope'" in settings


def _probed(adapter: Adapter, probe: Probe) -> str | None:
    usage = adapter.usage
    before = vars(usage).copy()
    usage.by_input = None
    try:
        return probe(adapter)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # An unknown architecture may fail in any way.
        return f"a trial raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    finally:
        vars(usage).update(before)
