"""Sparse autoencoders (Bricken et al. 2023; Cunningham et al., arXiv 2309.08600) as sites."""

from collections.abc import Iterable
from typing import Self

from mechattr.core.address import Indices
from mechattr.core.site import Site
from mechattr.features import files
from mechattr.features.coder import (
    Coder,
    ErrorTerm,
    Fit,
    Function,
    FunctionCoder,
    WeightCoder,
    checked,
    owner_of,
)
from mechattr.features.direction import as_prompts
from mechattr.features.subspace import in_one_layer
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike
from mechattr.text.prompts import Prompt


class Dictionary:
    """The features of one site: `encode` takes [row, width] to [row, feature], and `decode` back.

    Heads lie side by side in a row. The methods of a SAELens object work as they are. With `centre`
    each vector's mean is subtracted before encoding, as dictionaries trained on centred writing
    weights expect; by default that is done if a SAELens object says so and the norms are LayerNorm.

    An edit adds `decode(edited) - decode(encode(x))` to the activation, so the error term is kept
    (Marks et al., arXiv 2403.19647). The first use on a model runs `check` on that text, and
    refuses a poor fit, unless it `may_fit_poorly`.
    """

    def __init__(
        self,
        site: Site | str,
        encode: Function,
        decode: Function,
        *,
        centre: bool | None = None,
        name: str | None = None,
        may_fit_poorly: bool = False,
    ) -> None:
        site = in_one_layer(site, "A dictionary")
        if not (callable(encode) and callable(decode)):
            raise MechattrError(
                "Give a site and two functions, as in ma.Dictionary(site, sae.encode, sae.decode)."
            )
        settings = files.settings_of(owner_of(encode))
        if unfolded := files.unfolded_normalisation(settings):
            raise MechattrError(
                f"This autoencoder was trained on inputs normalised by {unfolded!r}, and its "
                "`encode` leaves that out. Fold it into the weights first, as SAELens can."
            )
        coder = FunctionCoder(name or _usual_name(site), site, encode, decode, bool(centre))
        self._hold(coder, settings if centre is None else {}, may_fit_poorly)

    @classmethod
    def load(
        cls,
        source: PathLike,
        folder: str | None = None,
        *,
        site: Site | str | None = None,
        centre: bool | None = None,
        name: str | None = None,
        revision: str | None = None,
        may_fit_poorly: bool = False,
        norm_factor: float | int | None = None,
    ) -> Self:
        """From the files of SAELens, Gemma Scope or sparsify, with nothing unpickled.

        `source` is a local folder or a hub repository, and `folder` the dictionary's place in it.
        `site` and `centre` default to what the files, or the names of their folders, say.
        `norm_factor` is what activations were multiplied by in training, if the weights lack it.
        """
        stored = files.read(source, folder, revision, norm_factor)
        reads_a_module = site is None and stored.is_of_a_module
        site = in_one_layer(stored.require_site() if site is None else site, "A dictionary")
        coder = WeightCoder(name or _usual_name(site), site, stored.weights, bool(centre))
        coder.reads_a_module = reads_a_module
        loaded = cls.__new__(cls)
        loaded._hold(coder, stored.settings if centre is None else {}, may_fit_poorly)
        return loaded

    def _hold(self, coder: Coder, settings: files.Settings, may_fit_poorly: bool) -> None:
        if files.expects_centring(settings, coder.site):
            coder.centre = coder.centres_under_layer_norm = True
        coder.may_fit_poorly = may_fit_poorly
        self._coder, self._error = coder, ErrorTerm(coder)

    def __repr__(self) -> str:
        return f"Dictionary({self._coder}, {self.site}{', centred' * self._coder.centre})"

    @property
    def site(self) -> Site:
        return self._coder.site

    def features(self, features: Indices = None, *, positions: Indices | str = None) -> Site:
        """All its features or some, as a site. Positions default to those of its own site."""
        return self._at(positions).in_basis(self._coder).narrowed(features=features)

    def error(self, *, positions: Indices | str = None) -> Site:
        """`x - decode(encode(x))`, as a site. Ablating it leaves the reconstruction alone."""
        return self._at(positions).in_basis(self._error)

    def check(self, model: Model, texts: Iterable[Prompt]) -> Fit:
        """The variance explained and the features active on these texts. It warns if poor."""
        return checked(model, self._coder, as_prompts(model, texts))

    def _at(self, positions: Indices | str) -> Site:
        return self.site if positions is None else self.site.narrowed(positions=positions)


def _usual_name(site: Site) -> str:
    return site.kind + "".join(map(str, site.layers or ()))
