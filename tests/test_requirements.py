import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("numpy", "2.0.0"),
        ("transformers", "5.0"),
        ("pyarrow", "15"),
        ("pandas", "2.2.0"),
        ("ray", "2.62"),  # Its private names have not been checked.
    ],
)
def test_releases_that_are_known_to_fail_are_shut_out(name, version):
    listed = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["ray"])
    (requirement,) = (one for one in listed if one.name == name)
    assert version not in requirement.specifier
