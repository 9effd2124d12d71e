"""Every architecture, for `make models`. It takes too long to be collected otherwise."""

import pytest

from tests.limits.test_models import hold_forms_to_one_answer, hold_to_the_stock_program
from tests.support.architectures import ARCHITECTURES


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(name):
    hold_to_the_stock_program(name)


@pytest.mark.parametrize("name", ["roberta", "gpt2", "opt", "llama", "bart", "t5", "deberta-v2"])
def test_every_form_of_a_program_has_the_same_limits(name):
    hold_forms_to_one_answer(name)
