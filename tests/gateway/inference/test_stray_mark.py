import msgspec
import pytest

from tests.api.streams import role, text
from warmroute.gateway.inference.stray_mark import StrayMark
from warmroute.reply import Chunk


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ([role(), text("<m>"), text("Noon.", "stop")], "Noon."),
        ([text("<m>It"), text(" is.<m>", "stop")], "It is."),
        ([text("Write "), text("<m>"), text(" there.", "stop")], "Write <m> there."),
    ],
)
def test_a_mark_is_removed_only_at_the_ends_of_a_reply(sent, shown):
    remover = StrayMark("<m>")
    events = [
        remover.remove_from([(msgspec.json.encode(each), msgspec.convert(each, Chunk))])[0] for each in sent
    ]
    assert "".join(chunk.choices[0].delta.content for _, chunk in events) == shown
    assert [msgspec.json.decode(payload, type=Chunk) for payload, _ in events] == [
        chunk for _, chunk in events
    ]
