from tests.support.rendering import IMAGE, assistant, parts, system, user
from warmroute.api.openai import chat
from warmroute.gateway.models.affinity import conversation_key

LATER = assistant("Done."), system("9 tokens left"), user("Go on")


def key(*messages, tenant="a"):
    return conversation_key(chat.parse({"messages": list(messages)}).request, tenant)


def billed(number):
    return system(parts(f"x-anthropic-billing-header: cch={number};", "Be brief."))


def test_a_conversation_keeps_its_key_whatever_becomes_of_its_instructions():
    task = user("Fix it")
    turns = [
        (billed(1), task),
        (billed(2), task, *LATER),
        (task, *LATER),
        (system("Monday"), task, system("!")),
    ]
    assert {key(*turn) for turn in turns} == {key(user(parts("Fix it")))}
    assert key(billed(1)) == key(billed(2), assistant("Done."))


def test_a_cache_marker_is_no_part_of_the_key():
    assert key(user([IMAGE | {"cache_control": {"type": "ephemeral"}}])) == key(user([IMAGE]), *LATER)


def test_other_conversations_have_other_keys():
    other_image = IMAGE | {"image_url": {"url": "data:image/png;base64,BBBB"}}
    openings = [
        (user("a"),),
        (user("a"), user("b")),
        (user([IMAGE]),),
        (user([other_image]),),
        (system("b"),),
        (system("c"),),
    ]
    assert len({key(user("a"), tenant="b"), *(key(*each) for each in openings)}) == len(openings) + 1
