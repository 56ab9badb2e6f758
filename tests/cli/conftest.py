import pytest

from tests import tiny


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for family in ("llama", "bert"):
        tiny.pair(family)[0].save_pretrained(root / family)
        tiny.tokenizer_of(family).save_pretrained(root / family)
    return root
