"""Runs on pretrained models."""

import functools

import pandas as pd
import pytest

import mechattr as ma
from tests.real.conftest import SST2, pair
from tests.runs.helpers import correct

DISTILGPT2 = "distilbert/distilgpt2"
pytestmark = pytest.mark.real


def test_another_head_is_refused_in_bfloat16(tmp_path):
    model = ma.load(DISTILGPT2, dtype="bfloat16", device="cpu")
    run = functools.partial(ma.run, examples=["The sky is"], methods=ma.Random(), out=tmp_path)
    run(model.under(ma.ablate(ma.Site("z", layers=4, heads=0))))
    with pytest.raises(ma.MechattrError, match=r"site of edit 0|another model"):
        run(model.under(ma.ablate(ma.Site("z", layers=2, heads=3))))


def test_labels_that_pandas_wrote_as_fractions_are_classes(tmp_path):
    good = ["warm and funny", "a great film", "i loved it", "beautifully made"]
    bad = ["dull and lifeless", "a terrible film", "i hated it", "badly made"]
    pd.DataFrame({"text": good + bad, "label": [1.0] * 4 + [0.0] * 4}).to_csv(tmp_path / "a.csv")
    assert correct(pair(SST2)[1], tmp_path / "a.csv", tmp_path / "run") == [True] * 8
