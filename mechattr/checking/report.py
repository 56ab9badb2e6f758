"""What a check found, a line for each thing tried."""

import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import pandas as pd
import torch
from torch import Tensor

from mechattr.support.errors import MechattrError, MechattrWarning
from mechattr.support.numerics import mismatch

Status = Literal["works", "refused", "wrong"]


@dataclass(frozen=True)
class Line:
    group: str
    name: str
    status: Status
    detail: str


@dataclass(frozen=True, repr=False)
class Check:
    """What `ma.check` returns. It prints as a list, and has `passed` if nothing is "wrong".

    What is "refused" raises an `ma.MechattrError` when it is used, and so gives no number.
    """

    model: str
    lines: tuple[Line, ...]

    @property
    def passed(self) -> bool:
        return all(line.status != "wrong" for line in self.lines)

    def frame(self) -> pd.DataFrame:
        """With the columns group, name, status and detail."""
        return pd.DataFrame(map(dataclasses.asdict, self.lines))

    def __repr__(self) -> str:
        text = [f"{self.model}, against plain transformers"]
        for group in dict.fromkeys(line.group for line in self.lines):
            own = [line for line in self.lines if line.group == group]
            text.append(f"\n{group}")
            if working := [line.name for line in own if line.status == "works"]:
                text.append(f"  works: {', '.join(working)}")
            for status, word in (("refused", "refused"), ("wrong", "WRONG")):
                text += [f"  {word}: {x.name}. {x.detail}" for x in own if x.status == status]
        ending = "Nothing differs." if self.passed else "Do not trust what is marked WRONG."
        return "\n".join([*text, "", ending])


class DiffersError(Exception):
    pass


def tried(group: str, name: str, attempt: Callable[[], object]) -> Line:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MechattrWarning)
            attempt()
    except torch.OutOfMemoryError:
        raise
    except MechattrError as error:
        return Line(group, name, "refused", str(error))
    except DiffersError as error:
        return Line(group, name, "wrong", str(error))
    except Exception as error:  # An unknown architecture may fail in any way.
        return Line(group, name, "wrong", f"It raised {type(error).__name__}: {error}")
    return Line(group, name, "works", "")


def require_same(
    found: Tensor, expected: Tensor, dtype: torch.dtype, what: str, scale: Tensor | None = None
) -> None:
    """Within 0.5% of `scale`, by default of what is expected, beyond the rounding of `dtype`."""
    if found.shape != expected.shape:
        raise DiffersError(f"{what} has shape {list(found.shape)}, and not {list(expected.shape)}.")
    if gap := mismatch(found, expected, dtype, expected if scale is None else scale):
        raise DiffersError(f"{what} is off by {gap:.1%}.")
