"""The one executor of passes. It owns batching, prefix reuse and the memory budget."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.core.backend import Backend, Hook
from mechattr.core.example import Example
from mechattr.core.intervention import Frame, Intervention, Reach
from mechattr.core.prompts import is_spelled_alike
from mechattr.core.site import UNEMBED_INPUT
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import finite, widen
from mechattr.support.progress import progress

T = TypeVar("T")
ALL = slice(None)
NOTHING = slice(0, 0)
_CPU_MEMORY = 2**29
_CPU_STREAM = 2**20
"""Numbers in the residual stream of one batch."""


@dataclass(frozen=True)
class Engine:
    backend: Backend
    intervention: Intervention = field(default_factory=Intervention)
    batch_size: int | None = None
    memory: int | None = None

    def under(self, intervention: Intervention) -> "Engine":
        for hook in intervention.bind(Frame(self.backend)):
            self.backend.require_editable(hook.name)
        return dataclasses.replace(self, intervention=self.intervention + intervention)

    @property
    def reach(self) -> Reach:
        if self.backend.has_user_hooks():
            return Reach.BATCH
        floor = Reach.POSITION if self.backend.is_tested else Reach.SEQUENCE
        return max(floor, self.intervention.reach)

    @property
    def shortcuts(self) -> bool:
        """Whether a pass may skip the positions that it does not need."""
        return not self.backend.is_classifier and self.reach == Reach.POSITION

    @property
    def budget(self) -> int:
        """Bytes of activations that one batch may hold."""
        if self.memory is None and self.backend.gpus:
            return min(map(_free_memory, self.backend.gpus)) // 2
        return self.memory or _CPU_MEMORY

    def run(
        self,
        examples: Sequence[Example],
        tokens: Int[Tensor, "batch pos"],
        read: Int[Tensor, "#batch read"] | None = None,
        hooks: Sequence[Hook] = (),
        cache: Any = None,
        offset: int = 0,
    ) -> Float[Tensor, "_batch _read vocab"]:
        """One pass over positions `offset` onwards, giving the logits at positions `read`."""
        frame = Frame(self.backend, examples, offset, tokens.shape[1])
        hooks = [*self.intervention.bind(frame), *hooks]

        def pick(x: Tensor) -> Tensor:
            assert read is not None
            return x[torch.arange(len(x))[:, None], read - offset]

        early = read is not None and self.shortcuts
        if early:
            hooks.insert(0, Hook(UNEMBED_INPUT, pick, first=True))
        if read is not None and len(read) == 1 and self.reach == Reach.POSITION:
            hooks += self.backend.last_mlp_only_at(read[0] - offset, hooks)
        with self.backend.running(hooks):
            logits = self.backend.forward(tokens, [len(e.tokens) for e in examples], cache)
        self.backend.usage.forward += len(tokens)
        return logits if early or read is None else pick(logits)

    def window(self, example: Example, targets: slice = ALL) -> Int[Tensor, "pos"]:
        """The tokens to feed in order to read `targets`."""
        last = example.read_positions[targets][-1]
        return example.tokens[: int(last) + 1] if self.shortcuts else self.backend.fed(example)

    def prefix(self, example: Example, stop: int, hooks: Sequence[Hook] = ()) -> Any:
        """The keys and values of the positions before `stop`, for `new_cache` to share."""
        cache, _ = self._clean_until(example, stop, example.read_positions[NOTHING], hooks)
        return self.backend.new_cache(1) if cache is None else cache

    def clean(self, example: Example, hooks: Sequence[Hook] = ()) -> Float[Tensor, "target vocab"]:
        """One teacher-forced pass, which serves every target."""
        with torch.no_grad():
            tokens = self.window(example)[None]
            return finite(self.run([example], tokens, example.read_positions[None], hooks)[0])

    def reader(self, example: Example) -> Callable[..., Tensor]:
        """`example.read` for variants of the example: KL is measured from this view's own run."""
        if example.readout == "kl":
            return functools.partial(example.read, clean=self.clean(example))
        return example.read

    def origin(self) -> dict[str, Any]:
        """The model and the edits, as a result records them."""
        edits = [
            {"kind": edit.kind, "sites": list(edit.sites), "digest": None}
            for edit in self.intervention.edits
        ]
        return {**self.backend.about, "edits": edits}

    def sweep(
        self,
        example: Example,
        count: int,
        vary: Callable[[slice, slice], Sequence[Hook]],
        reduce: Callable[[Tensor, slice], Tensor],
        *,
        targets: slice = ALL,
        start: int | Int[Tensor, "count"] = 0,
        unembed: bool = True,
    ) -> Float[Tensor, "count ..."]:
        """Run `count` variants of one example, none of which differs before its position `start`.

        `vary(rows, positions)` gives the hooks that turn a batch into the variants `rows`, on the
        positions fed. `reduce(logits, rows)` shrinks their [batch, target, vocab] logits. A batch
        begins at its earliest `start`, and takes what lies before that from one clean pass.
        """
        tokens, read = self.window(example, targets), example.read_positions[targets]
        starts = torch.as_tensor(start).expand(count).clamp(max=int(read[-1]))
        starts = starts * (self.shortcuts and count > 1)
        read = read if unembed else read[NOTHING]
        prefix, clean = self._clean_until(example, int(starts.max()), read)

        def run(rows: slice) -> Tensor:
            batch, first = rows.stop - rows.start, int(starts[rows].min())
            cache = self.backend.new_cache(batch, prefix, first) if first else None
            hooks, fed = vary(rows, slice(first, len(tokens))), tokens[first:].expand(batch, -1)
            logits = self.run([example], fed, read[None, read >= first], hooks, cache, first)
            if clean is not None and (before := int((read < first).sum())):
                logits = torch.cat([clean[:, :before].expand(batch, -1, -1), logits], dim=1)
            return reduce(logits, rows)

        with torch.no_grad():
            size = self.rows_per_pass(len(tokens), len(read), int(starts.min()), prefix is not None)
            return finite(torch.cat(list(in_batches(count, size, run, "passes"))).cpu())

    def _clean_until(
        self, example: Example, stop: int, read: Tensor, hooks: Sequence[Hook] = ()
    ) -> tuple[Any, Tensor | None]:
        """The keys and values before `stop`, and the logits at those of `read` that lie there."""
        if not stop:
            return None, None
        cache, fed = self.backend.new_cache(1), example.tokens[None, :stop]
        with torch.no_grad():
            logits = self.run([example], fed, read[None, read < stop], hooks, cache)
        self.backend.usage.forward -= 1  # It is the first part of the passes that follow.
        return cache, logits

    def rows_per_pass(
        self, length: int, reads: int, start: int = 0, cached: bool = False, gradients: bool = False
    ) -> int:
        """`rows_per_batch`, but on a CPU no more than stay in its cache, which is faster.

        Batched `gradients` make extra copies, which pay only on short sequences.
        """
        size = self.rows_per_batch(length, reads, max(start, cached))
        if self.batch_size is not None or self.backend.gpus:
            return size
        numbers = (length - start) * self.backend.cfg.d_model * (8 if gradients else 1)
        return min(size, max(1, _CPU_STREAM // numbers))

    def rows_per_batch(
        self, length: int, reads: int, start: int = 0, backward: bool = False
    ) -> int:
        """How many sequences fit the budget, by an estimate of what is alive at the peak."""
        if self.reach == Reach.BATCH:
            return 1
        if self.batch_size is not None:
            return self.batch_size
        cfg, fed = self.backend.cfg, length - start
        block = fed * (8 * cfg.d_model + 4 * (cfg.d_mlp or 0) + 4 * cfg.n_heads * length)
        cached = 2 * cfg.n_layers * length * self.backend.n_kv_heads * cfg.d_head if start else 0
        vocab = 0 if self.backend.is_classifier else cfg.d_vocab
        logits = vocab * (4 * reads + (0 if self.shortcuts else length))
        floats = block * (cfg.n_layers if backward else 1) + cached + logits
        return max(1, self.budget // (4 * floats))

    def check(self, example: Any) -> None:
        """Raise unless this model, with its hooks, can explain the example by teacher forcing."""
        if not isinstance(example, Example) or not example.targets:
            raise MechattrError(
                f"Expected an example with a target, not {example!r}. Make one with "
                "model.generate(prompt) or model.example(prompt, target=...)."
            )
        example.require_runnable()
        backend = self.backend
        outputs = len(backend.cfg.classes) if backend.is_classifier else backend.cfg.d_vocab
        if (
            example.is_classification != backend.is_classifier
            or int(example.tokens.max()) >= backend.cfg.d_vocab
            or max(example.targets + example.foils + example.target_set + example.foil_set)
            >= outputs
            or not is_spelled_alike(backend, example)
        ):
            raise MechattrError("This example was made by another model. Make it with this one.")
        backend.check_fits(len(backend.fed(example)), "The example")
        for edit in self.intervention.edits:
            edit.check(example)
        if not self.shortcuts and not backend.is_classifier:
            self._check_causal(example)

    def _check_causal(self, example: Example) -> None:
        forced = self.clean(example)
        tolerance = max(2e-3, 8 * torch.finfo(forced.dtype).eps * float(forced.abs().max()))
        for target in {0, len(forced) - 1}:
            read = example.read_positions[target]
            try:
                with torch.no_grad():
                    step = self.run([example], example.tokens[None, : read + 1], read.view(1, 1))
            except (IndexError, RuntimeError, MechattrError):
                return  # The hook fits the whole sequence only, so that is its one meaning.
            gap = widen(step[0, 0]).log_softmax(-1) - widen(forced[target]).log_softmax(-1)
            if gap.abs().max() > tolerance:
                raise MechattrError(
                    "Under these hooks teacher forcing does not reproduce generation: "
                    f"log-probabilities differ by {float(gap.abs().max()):.3g}. A hook is random "
                    "or depends on the sequence's length, as `x[:, -1] += v` does. Name positions "
                    "instead, as in ma.steer(ma.Site(..., positions=[-1]), v)."
                )


def _free_memory(gpu: torch.device) -> int:
    """What torch holds in reserve is free too."""
    spare = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + spare


class OutOfMemoryError(MechattrError, torch.OutOfMemoryError):
    """The user's to put right, unless an outer batch can still be halved."""


def in_batches(count: int, size: int, run: Callable[[slice], T], label: str) -> Iterator[T]:
    """`run` on consecutive slices of `range(count)`, halving the batch when memory runs out."""
    done = 0
    with progress(label, total=count) as bar:
        while done < count:
            rows = slice(done, min(done + size, count))
            try:
                result = run(rows)
            except torch.OutOfMemoryError as error:
                size = (rows.stop - rows.start) // 2
                if not size:
                    raise OutOfMemoryError(
                        "One sequence does not fit in memory. Shorten it, or load the model in "
                        "bfloat16."
                    ) from error
                continue
            bar.update(rows.stop - done)
            done = rows.stop
            yield result
