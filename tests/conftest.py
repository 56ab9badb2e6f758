import os

import pytest
import torch
from hypothesis import settings

from tests import tiny

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
SLOW_MARKS = ("real", "browser", "peer", "ray", "study")
SLOW_FAMILIES = {*tiny.FAMILIES, *tiny.MORE_DECODERS, *tiny.MORE_CLASSIFIERS, *tiny.SEQ2SEQ}
SLOW_FAMILIES -= {"llama", "bert"}


@pytest.fixture(autouse=True, scope="session")
def _unchecked_children():
    """In a process that a test starts, wrapping every function would only take time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXTYPING_DISABLE", "1")
        yield


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    return request.param


@pytest.fixture(params=tiny.DECODERS)
def decoder(request):
    return request.param


@pytest.fixture(params=tiny.CLASSIFIERS)
def classifier(request):
    return request.param


@pytest.fixture
def llama():
    return tiny.model("llama")


@pytest.fixture
def gpt2():
    return tiny.model("gpt2")


@pytest.fixture
def bert():
    return tiny.model("bert")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        values = getattr(getattr(item, "callspec", None), "params", {}).values()
        is_other_family = any(value in SLOW_FAMILIES for value in values if isinstance(value, str))
        if is_other_family or any(map(item.get_closest_marker, SLOW_MARKS)):
            item.add_marker("slow")


def pytest_configure(config):
    # Not in pyproject.toml, which would import the package before jaxtyping can instrument it.
    config.addinivalue_line("filterwarnings", "error::mechattr.support.errors.MechattrWarning")
