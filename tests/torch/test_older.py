"""A feature that an older torch lacks is refused there with the version that it needs."""

import contextlib
import enum
from pathlib import Path

import pytest
import torch

import exportkit as ek
from exportkit._torch.versions import is_at_least
from tests.support.older import LACKS
from tests.support.programs import assert_same, module_of

X = torch.ones(2)


class Level(enum.Enum):
    LOW = 1


def works_from(release):
    if is_at_least(release):
        return contextlib.nullcontext()
    return pytest.raises(ek.UnsupportedError, match=f"needs torch {release} or later")


def test_a_plain_enum_as_an_argument():
    model = module_of(lambda self, x, level: x + level.value)
    with works_from("2.12"):
        assert_same(ek.export(model, (X, Level.LOW)).module()(X, Level.LOW), X + 1)


@pytest.mark.skipif(is_at_least("2.11"), reason="tests/export/test_strings.py has the export")
def test_a_strict_export_with_a_formula():
    model = module_of(lambda self, x, y, z: torch.cat([x, y]) + z)
    with works_from("2.11"):
        ek.export(model, (X, X, torch.ones(4)), dynamic_shapes=["a", "b", "a+b"], strict=True)


def test_each_listed_test_exists():
    for test in (test for lack in LACKS for test in lack.ids):
        path, _, function = test.partition("[")[0].partition("::")
        source = (Path(__file__).parents[2] / path).read_text(encoding="utf-8")
        assert not function or f"def {function}(" in source, test
