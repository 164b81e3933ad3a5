import pytest

from warmroute.api.openai.tokenize import check_decoded_length
from warmroute.errors import Fault, RequestError


def test_ids_that_spell_more_than_the_limit_are_refused_before_they_are_decoded():
    check_decoded_length([7] * 65_536, lambda _: " " * 128)
    with pytest.raises(RequestError) as raised:
        check_decoded_length([7] * 65_537, lambda _: " " * 128)
    assert raised.value.fault is Fault.TOO_LARGE
