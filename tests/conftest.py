import os

import pytest
import torch
from hypothesis import settings

from tests import tiny

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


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


def pytest_configure(config):
    # Not in pyproject.toml, which would import the package before jaxtyping can instrument it.
    config.addinivalue_line("filterwarnings", "error::mechattr.support.errors.MechattrWarning")
    # Most tests explain the default readout on purpose. Those of this warning turn it back on.
    config.addinivalue_line("filterwarnings", "ignore:This explains the target's plain logit")
