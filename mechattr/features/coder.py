"""A dictionary's features and its error as bases, from its weights or from two functions.

A `Coder` encodes a few positions at a time. A wrong convention of centring or of site raises
nothing by itself, so its fit is measured when a model first uses it.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakSet

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechattr.core.address import Layout
from mechattr.core.edits import NO_EDITS, digest_of
from mechattr.core.example import Example
from mechattr.core.site import Basis, Chosen, Site
from mechattr.features.direction import is_ordinary
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, warn
from mechattr.support.numbers import FEATURES_AT_ONCE, differentiable, finite, pull_back, widen
from mechattr.text import prompts

LEAST_EXPLAINED = 0.5
_FEWEST_TOKENS = 4
_EXAMPLES_VETTED = 16
# What was found of each dictionary on each model. All the views of a model share its layout.
_VETTED = WeakKeyDictionary[Layout, WeakSet[Any]]()
_MET = WeakKeyDictionary[Layout, WeakSet[Any]]()
_MISFIRES = WeakKeyDictionary[Layout, WeakKeyDictionary[Any, bool]]()
_DWARFS = 3
_PROBED_POSITIONS = 8


Selection = Literal["all", "topk", "abstopk", "groupmax"]
Scaling = Literal["none", "constant_norm_rescale", "layer_norm"]


Function = Callable[..., Any]


class Coder(Basis):
    role = "features"
    may_fit_poorly = False
    centres_under_layer_norm = False
    """TransformerLens ignores a request to centre where the norms would not undo it."""
    reads_a_module = False
    """Its site was told from the name of a Hugging Face module."""

    def __init__(self, name: str, site: Site, centre: bool) -> None:
        self.name, self.site, self.heads, self.centre = name, site, site.heads, centre

    def encode(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell feature"]:
        raise NotImplementedError

    def rebuilt(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell width"]:
        raise NotImplementedError

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell feature"]:
        codes = (self.encode(some) for some in self.pieces(x))
        return torch.cat([code if chosen is None else code[:, chosen] for code in codes])

    def residue(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell width"]:
        return torch.cat([some - self.rebuilt(some) for some in self.pieces(x)])

    def vet(self, model: Any, examples: Sequence[Example]) -> None:
        vet(model, self, examples)

    def misfires_first(self, model: Any) -> bool:
        return misfires_first(model, self)

    def meet(self, model: Model) -> None:
        """Settle what its files leave to the model."""
        met = _MET.setdefault(model.layout, WeakSet())
        if self.reads_a_module and self.site.kind in ("attn_out", "mlp_out") and self not in met:
            (layer,) = self.site.names(model.layout)
            if not model.joins_the_stream_as_it_is(self.site.kind, layer):
                raise MechattrError(
                    f"The dictionary {self} was trained on a module's own output, which this model "
                    f"norms, scales or adds to before it is {self.site.kind!r}. Use one for the "
                    "residual stream."
                )
            met.add(self)
        if self.centres_under_layer_norm:
            norm = getattr(model.hooked.cfg, "normalization_type", None) or ""
            if self.centre != norm.startswith("LN"):
                self.centre = not self.centre
                vars(self).pop("_digest", None)

    def pieces(self, x: Tensor, of: Tensor | None = None) -> Sequence[Tensor]:
        """The rows of `x`, or the same rows `of` another, in pieces that fit when dense."""
        return (x if of is None else of).split(max(1, FEATURES_AT_ONCE // self.size(x.shape[1])))

    def centred(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell width"]:
        return x - x.mean(dim=1, keepdim=True) if self.centre else x


class ErrorTerm(Basis):
    """What the features leave out: x - decode(encode(x))."""

    role = "error"

    def __init__(self, coder: Coder) -> None:
        self.coder, self.name, self.heads = coder, f"{coder.name}.error", coder.heads

    @property
    def owner(self) -> Basis:
        return self.coder

    def digest(self) -> str | None:
        return self.coder.digest()

    def size(self, width: int) -> int:
        self.coder.size(width)
        return width

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell width"]:
        return self.coder.residue(x)

    def shift(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, change: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell width"]:
        return change

    def slopes(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, gradient: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell width"]:
        return gradient

    def vet(self, model: Any, examples: Sequence[Example]) -> None:
        self.coder.vet(model, examples)

    def misfires_first(self, model: Any) -> bool:
        return self.coder.misfires_first(model)


@dataclass(frozen=True)
class Fit:
    """Over `tokens` positions: all but each text's first, and its special tokens.

    `variance_explained` is 1 less the squared error over the variance about their mean. `active` is
    the mean number of features that are not 0, and `width` the number of the site's entries.
    """

    variance_explained: float
    active: float
    width: int
    tokens: int

    def __str__(self) -> str:
        return (
            f"{self.variance_explained:z.0%} of the variance explained, with {self.active:.1f} "
            f"features active at a token, over {self.tokens} tokens"
        )

    @property
    def is_poor(self) -> bool:
        """It explains under half, or has more features active than the site has entries."""
        return not (self.variance_explained >= LEAST_EXPLAINED and self.active <= self.width)

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame([dataclasses.asdict(self)])


def checked(model: Model, coder: "Coder", examples: Sequence[Example]) -> Fit:
    coder.meet(model)
    plain = model.with_edits(NO_EDITS)
    found = _measured(plain, coder, examples)
    if found is None:
        raise MechattrError(
            f"A variance needs {_FEWEST_TOKENS} or more different tokens, besides each text's "
            "first. Give more text."
        )
    if found.is_poor:
        warn(_complaint(plain, coder, examples, found))
    else:
        _VETTED.setdefault(model.layout, WeakSet()).add(coder)
    return found


def vet(model: Model, coder: "Coder", examples: Sequence[Example]) -> None:
    """Refuse a poor fit. It is measured once for a model, on the first long enough examples."""
    coder.meet(model)
    if coder.may_fit_poorly or coder in _VETTED.get(model.layout, ()) or not examples:
        return
    plain, some = model.with_edits(NO_EDITS), examples[:_EXAMPLES_VETTED]
    if not (found := _measured(plain, coder, some)):
        return
    if found.is_poor:
        raise MechattrError(
            f"{_complaint(plain, coder, some, found)} If this text is just unusual, first call "
            "sae.check(model, texts) on usual ones. To use it anyway, give it may_fit_poorly=True."
        )
    _VETTED.setdefault(model.layout, WeakSet()).add(coder)


def misfires_first(model: Model, coder: "Coder") -> bool:
    """Whether the first activation and its error both dwarf a later activation.

    A decoder makes an attention sink of its first position, whatever the token. So any ids will do,
    and the answer does not depend on which text was run first.
    """
    known = _MISFIRES.setdefault(model.layout, WeakKeyDictionary())
    if coder not in known:
        coder.meet(model)
        example = prompts.fixed_ids(model.processor, _PROBED_POSITIONS)
        site = coder.site.narrowed(positions=None)
        with torch.no_grad():
            ((_, values),) = model.with_edits(NO_EDITS).read_each([example], site)
            x = widen(values[0]).flatten(1).to(model.device)
            first = torch.minimum(x[0].norm(), coder.residue(x[:1]).norm())
        is_far = bool(first >= _DWARFS * x[1:].norm(dim=1).median())
        known[coder] = model.is_causal and is_far
    return known[coder]


def _complaint(model: Model, coder: "Coder", examples: Sequence[Example], found: Fit) -> str:
    other = copy.copy(coder)
    other.centre = not coder.centre
    tried = _measured(model, other, examples)
    remedy = "Check its layer, its kind of site and its model, and that it was trained on like text"
    if tried and not tried.is_poor:
        remedy = f"With centre={other.centre} it has {tried}, so set that"
    return f"The dictionary {coder} fits {coder.site} poorly: {found}. {remedy}."


def _measured(model: Model, coder: "Coder", examples: Sequence[Example]) -> Fit | None:
    """The fit on these examples, or None if they have too little variance to show it."""
    site, device = coder.site, model.device
    kept = [is_ordinary(model, e)[model.fed_positions(e, site)] for e in examples]
    tokens = sum(int(own.sum()) for own in kept)
    if tokens < _FEWEST_TOKENS:
        return None
    total: Tensor = torch.zeros((), dtype=torch.float64)
    squares = errors = active = 0.0
    for index, values in model.read_each(examples, site):
        x = widen(values[0, kept[index]]).flatten(1).to(device)
        for some in coder.pieces(x) if len(x) else ():
            with torch.no_grad():
                active += int(coder.read(some, None).count_nonzero())
                # An offset that centring takes away is no error, as the model's norms ignore it.
                residue = coder.residue(some) - (some - coder.centred(some))
            errors += float(finite(residue).square().sum())
            centred = coder.centred(some).cpu().double()
            total, squares = total + centred.sum(dim=0), squares + float(centred.square().sum())
    variance = squares - float(total.square().sum()) / tokens
    if variance <= 1e-9 * squares:
        return None
    return Fit(1 - errors / variance, active / tokens, len(total), tokens)


@dataclass(frozen=True)
class Weights:
    """With p = (x - `offset`) `W_enc`, a feature is ReLU(`gain` p + `b_enc`) if p + `b_gate` is
    above `threshold`. `selection` then keeps `k` of them. `scaling` is undone after decoding.
    """

    W_enc: Tensor
    b_enc: Tensor
    W_dec: Tensor
    b_dec: Tensor
    offset: Tensor
    gain: Tensor
    b_gate: Tensor
    threshold: Tensor
    selection: Selection = "all"
    k: int = 0
    scaling: Scaling = "none"

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def for_inputs_times(self, factor: float) -> "Weights":
        """From weights that were trained on `factor` times the activation."""
        decoding = {name: getattr(self, name) / factor for name in ("offset", "W_dec", "b_dec")}
        return dataclasses.replace(self, W_enc=self.W_enc * factor, **decoding)

    def check(self) -> "Weights":
        if self.W_enc.ndim != 2:
            raise MechattrError("its encoder is not a matrix")
        width, count = self.W_enc.shape
        shapes = {"W_enc": [width, count], "W_dec": [count, width], "b_dec": [width]}
        for name, tensor in self.tensors.items():
            wanted = [width] if name == "offset" else shapes.get(name, [count])
            if list(tensor.shape) != wanted:
                raise MechattrError(f"its {name} is {list(tensor.shape)}, and not {wanted}")
            if tensor.isnan().any():
                raise MechattrError(f"its {name} holds NaN")
        fits = 0 < self.k <= count and not (self.selection == "groupmax" and count % self.k)
        if self.selection != "all" and not fits:
            raise MechattrError(f"k={self.k} does not fit its {count} features")
        return self


class WeightCoder(Coder):
    def __init__(self, name: str, site: Site, weights: Weights, centre: bool) -> None:
        super().__init__(name, site, centre)
        self.weights = weights
        self._copies: dict[tuple[torch.device, torch.dtype], Weights] = {}

    def digest(self) -> str | None:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str | None:
        own = self.weights
        settings = f"{own.selection} {own.k} {own.scaling} {self.centre} {self.heads}".encode()
        return digest_of([*own.tensors.values(), torch.tensor(list(settings))])

    def size(self, width: int) -> int:
        expected, count = self.weights.W_enc.shape
        if width != expected:
            raise MechattrError(
                f"The dictionary {self} is for vectors of {expected} entries, but {self.site} has "
                f"{width} in this model. Load the model that it was trained on, or give its `site`."
            )
        return count

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell feature"]:
        if chosen is None or self.weights.selection != "all":
            return super().read(x, chosen)
        return self._features(self._scaled(x)[0], chosen)

    def shift(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, change: Float[Tensor, "cell feature"]
    ) -> Float[Tensor, "cell width"]:
        return change @ self._rows(x, chosen) * self._scaled(x)[1]

    def slopes(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, gradient: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell feature"]:
        return gradient @ self._rows(x, chosen).T * self._scaled(x)[1]

    def encode(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell feature"]:
        return self._features(self._scaled(x)[0], slice(None))

    def rebuilt(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell width"]:
        own, (scaled, scale, mean) = self._like(x), self._scaled(x)
        return (self._features(scaled, slice(None)) @ own.W_dec + own.b_dec) * scale + mean

    def _features(self, x: Tensor, chosen: Tensor | slice) -> Tensor:
        own = self._like(x)
        p = (x - own.offset) @ own.W_enc[:, chosen]
        values = (p * own.gain[chosen]).add_(own.b_enc[chosen])
        if own.selection == "all":
            return values.relu() * (p + own.b_gate[chosen] > own.threshold[chosen])
        if own.selection == "groupmax":
            best = values.unflatten(1, (own.k, -1)).argmax(dim=2)
            kept = best + torch.arange(0, values.shape[1], values.shape[1] // own.k).to(best)
        else:
            ranked = values.abs() if own.selection == "abstopk" else values
            kept = ranked.detach().topk(own.k, sorted=False).indices
        top = values.gather(1, kept)
        top = top if own.selection == "abstopk" else top.relu()
        return torch.zeros_like(values).scatter_(1, kept, top)

    def _scaled(self, x: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """What is encoded, and the factor and the term that take a decoded vector back."""
        x = self.centred(x)
        if self.weights.scaling == "constant_norm_rescale":
            scale = x.norm(dim=1, keepdim=True) / x.shape[1] ** 0.5
            scale = scale.masked_fill(scale == 0, 1)
            return x / scale, scale, 0.0
        if self.weights.scaling == "layer_norm":
            mean, spread = x.mean(dim=1, keepdim=True), x.std(dim=1, keepdim=True)
            return (x - mean) / (spread + 1e-5), spread, mean
        return x, 1.0, 0.0

    def _rows(self, x: Tensor, chosen: Chosen) -> Tensor:
        return self._like(x).W_dec if chosen is None else self._like(x).W_dec[chosen]

    def _like(self, x: Tensor) -> Weights:
        if (x.device, x.dtype) not in self._copies:
            with torch.inference_mode(False):
                moved = {name: one.to(x) for name, one in self.weights.tensors.items()}
            self._copies[x.device, x.dtype] = dataclasses.replace(self.weights, **moved)  # type: ignore[arg-type]
        return self._copies[x.device, x.dtype]


def owner_of(function: Function) -> Any:
    """The object whose method it is, or else the function."""
    return getattr(function, "__self__", function)


class FunctionCoder(Coder):
    """Each call of `decode` follows one of `encode`, as autoencoders that normalise need."""

    def __init__(
        self, name: str, site: Site, encode: Function, decode: Function, centre: bool
    ) -> None:
        super().__init__(name, site, centre)
        self._encode, self._decode = encode, decode
        self._sizes: dict[int, int] = {}

    @property
    def functions(self) -> tuple[Function, Function]:
        return self._encode, self._decode

    def size(self, width: int) -> int:
        if width not in self._sizes:
            self._sizes[width] = self._tried(width)
        return self._sizes[width]

    def encode(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell feature"]:
        given = _as_its_weights(self._encode, self.centred(x))
        if self._joins_heads:
            given = given[:, None]
        code = self._encode(given)
        if not isinstance(code, Tensor) or code.shape[:-1] != x.shape[:1]:
            got = list(code.shape) if isinstance(code, Tensor) else f"a {type(code).__name__}"
            raise MechattrError(
                f"`encode` gave {got} for {list(x.shape)}, and must give [row, feature]. For a "
                "sparsify model, use ma.Dictionary.load on its folder."
            )
        return code.to_dense().to(x)

    def rebuilt(
        self, x: Float[Tensor, "cell width"], chosen: Chosen = None, change: Tensor | None = None
    ) -> Float[Tensor, "cell width"]:
        code = self.encode(x)
        if change is not None:
            code = code + change if chosen is None else code.index_add(1, chosen, change)
        decoded = self._decode(_as_its_weights(self._decode, code))
        if not isinstance(decoded, Tensor) or decoded.numel() != x.numel():
            raise MechattrError(
                f"`decode` must give a tensor like the one that was encoded, {list(x.shape)}. A "
                "transcoder has no one site, and cannot be used."
            )
        return decoded.reshape(x.shape).to(x)

    def shift(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, change: Float[Tensor, "cell feature"]
    ) -> Float[Tensor, "cell width"]:
        pairs = zip(self.pieces(x), self.pieces(x, of=change), strict=True)
        return torch.cat(
            [self.rebuilt(some, chosen, by) - self.rebuilt(some) for some, by in pairs]
        )

    def slopes(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, gradient: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell feature"]:
        count, found = self.size(x.shape[1]) if chosen is None else len(chosen), []
        for some, slope in zip(self.pieces(x), self.pieces(x, of=gradient), strict=True):
            with differentiable():
                change = some.new_zeros(len(some), count).requires_grad_()
                rebuilt = self.rebuilt(some.clone(), chosen, change)
                if not rebuilt.requires_grad:
                    raise MechattrError(
                        f"The decoder of {self} has no gradient. Write it in torch."
                    )
                found += pull_back(rebuilt, [change], slope)
        return torch.cat(found)

    @property
    def _joins_heads(self) -> bool:
        """Whether the encoder joins the heads itself, as SAELens does at `z`."""
        return bool(getattr(owner_of(self._encode), "hook_z_reshaping_mode", False))

    def _tried(self, width: int) -> int:
        """The number of features, from two made-up vectors."""
        x, failures = torch.linspace(-1, 1, 2 * width).view(2, width), []
        # A plain function does not say where its weights are, or of what type.
        for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            for dtype in (torch.float32, torch.float64):
                try:
                    with torch.no_grad():
                        count = self.encode(x.to(device, dtype)).shape[1]
                        self.rebuilt(x.to(device, dtype))
                    return count
                except (RuntimeError, ValueError, TypeError, IndexError) as error:
                    failures.append(error)
        raise MechattrError(
            f"The dictionary {self} does not take the vectors of {self.site}, which have {width} "
            f"entries here ({failures[0]}). Check its site and its model."
        ) from failures[0]


def _as_its_weights(function: Function, x: Tensor) -> Tensor:
    owner = owner_of(function)
    weight = next(owner.parameters(), None) if isinstance(owner, nn.Module) else None
    return x if weight is None else x.to(weight)
