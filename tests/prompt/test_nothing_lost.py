"""Every text of a request reaches the prompt once and in order, or the refusal gives the true reason."""

import random
import re
from itertools import count

import pytest

from tests.prompt.dialects import DIALECTS, conversation_in
from tests.prompt.odd_templates import MENDABLE, odd_renderer
from tests.support.rendering import (
    IMAGE,
    TOOL,
    all_template_names,
    assistant,
    call,
    harmony_renderer,
    parts,
    render,
    render_text,
    result,
    shared_renderer,
    shows_results,
    system,
    template_renderer,
    text_of,
    tiny_renderer,
    user,
)
from warmroute.errors import RequestError

WITHOUT_RESULTS = {"gemma-3", "phi-3.5", "phi-4", "tinyllama", "more/olmo-3-think"}


def random_history(rng):
    """Any role after any other, with calls that may lack results and results that may lack calls."""
    numbers, history = count(), []

    def texts():
        return [f"T{next(numbers)}X" for _ in range(rng.choice((1, 1, 2, 3)))]

    for _ in range(rng.choice((0, 1, 1, 2))):
        history.append((rng.choice(("system", "developer")), texts()))
    roles = (
        ["user"] * 5 + ["assistant"] * 3 + ["system", "developer"] + rng.choice(([], ["call"] * 5 + ["lost"]))
    )
    for role in rng.choices(roles, k=rng.randrange(not history, 8)):
        if role == "call":
            ids = [f"call_{next(numbers)}" for _ in range(rng.choice((1, 1, 2)))]
            history.append((role, rng.choice(([], texts())), ids))
            for id_ in ids:
                history += [("system", texts())] if rng.random() < 0.1 else []
                history += [("result", texts(), id_)] if rng.random() < 0.9 else []
        else:
            history.append(("result", texts(), "gone") if role == "lost" else (role, texts()))
    return history + ([("user", texts())] if history[-1][0] in ("assistant", "call") else [])


def texts_beside_calls(conversation):
    """Messages and Responses make one turn of a reply and the calls next to it."""
    beside = [message["content"] for message in conversation.messages if "tool_calls" in message]
    return set(re.findall(r"T\d+X", str(beside)))


def check(name, renderer, history, dialect, with_tools):
    conversation = conversation_in(dialect, history, with_tools)
    case = (name, dialect, with_tools, history)
    try:
        text = text_of(renderer, renderer.render(conversation))
    except RequestError as error:
        assert name in WITHOUT_RESULTS and "has no tool calls" in error.message, (error.message, case)
        return
    shown, optional = re.findall(r"T\d+X", text), texts_beside_calls(conversation)
    sent = [each for _, texts, *_ in history for each in texts]
    assert [each for each in shown if each not in optional] == [
        each for each in sent if each not in optional
    ], case
    assert len(shown) == len(set(shown)), case
    assert not re.search(r"""['"]text['"]: ?['"]T\d""", text), case


@pytest.mark.parametrize("dialect", DIALECTS)
def test_on_every_template(dialect, cases=20):
    rng = random.Random(dialect)
    renderers = {name: template_renderer(name) for name in all_template_names()}
    for name, renderer in (renderers | {name: odd_renderer(name) for name in MENDABLE}).items():
        for _ in range(cases):
            check(
                name,
                renderer,
                random_history(rng),
                dialect,
                name == "hermes-3-tool-use" or rng.random() < 0.5,
            )


def test_on_the_formats_in_code():
    """Mistral's library moves all instructions to the last user turn, as its models were trained."""
    rng = random.Random(0)
    for _ in range(60):
        history = random_history(rng)
        check("kimi-k3", shared_renderer("kimi"), history, "chat", True)
        check("harmony", harmony_renderer(), history, "chat", True)
        turns = [message for message in history if message[0] not in ("system", "developer")]
        check("mistral", shared_renderer("tekken"), [*turns, ("user", ["T999X"])], "chat", True)


def test_only_templates_without_results_have_gaps():
    gaps = {name for name in all_template_names() if template_renderer(name).gaps()}
    assert gaps == WITHOUT_RESULTS | {"hermes-3-tool-use"}  # which cannot render without tools
    assert not any(shows_results(template_renderer(name)) for name in WITHOUT_RESULTS)
    assert {name: gaps for name in MENDABLE if (gaps := odd_renderer(name).gaps())} == {}


LOOP = [user("a"), assistant("", call()), result("r")]


@pytest.mark.parametrize(
    ("name", "sound", "harmed"),
    [
        ("keeps ten messages", LOOP * 3, LOOP * 4),
        ("keeps the last result", LOOP, LOOP * 2),
        ("shortens long text", [user("a" * 4000)], [user("a" * 6000)]),
    ],
)
def test_a_loss_that_no_form_avoids_refuses_only_the_requests_that_it_touches(name, sound, harmed):
    renderer = odd_renderer(name)
    assert any("leaves out" in gap for gap in renderer.gaps())
    assert render(renderer, *sound).ids
    with pytest.raises(RequestError, match=r"template leaves out (user|tool result) text"):
        render(renderer, *harmed)


@pytest.mark.parametrize(
    ("name", "given", "same_as"),
    [
        ("gemma-3", [user("A"), user("B")], [user("A\n\nB")]),
        ("gemma-3", [user(parts("Soup 4\n", "Price?"))], [user("Soup 4\nPrice?")]),
        ("gemma-4", [system(parts("A", "B")), user("C")], [system("A\nB"), user("C")]),
        ("mistral-nemo", [system("S"), *LOOP], [user("S\n\na"), *LOOP[1:]]),
        (
            "mistral-nemo",
            [assistant("A"), assistant("B"), user("C")],
            [user(""), assistant("A\n\nB"), user("C")],
        ),
        ("qwen3.5", [system("S")], [system("S"), user("")]),
    ],
)
def test_repairs(name, given, same_as):
    assert render_text(template_renderer(name), *given) == render_text(template_renderer(name), *same_as)


@pytest.mark.parametrize("name", ["gpt-oss", "first call only"])
def test_a_template_that_shows_one_call_gets_a_turn_for_each(name):
    renderer = odd_renderer(name) if name in MENDABLE else template_renderer(name)
    calls = [call(f"c{number}", f'{{"path": "file{number}"}}') for number in (1, 2)]
    text = render_text(renderer, user("a"), assistant("", *calls), result("one"), result("two", "c2"))
    assert re.findall(r"file\d|one|two", text)[-4:] == ["file1", "one", "file2", "two"]


@pytest.mark.parametrize("name", ["gpt-oss", "llama-3.3"])
def test_there_each_result_follows_its_own_call(name):
    def shown(*turns):
        return re.findall(r"file\d|res\d", render_text(template_renderer(name), user("a"), *turns))

    one, two = (call(f"c{number}", f'{{"path": "file{number}"}}') for number in (1, 2))
    results = [result("res1"), result("res2", "c2")]
    assert shown(assistant("", one), assistant("", two), *results) == ["file1", "res1", "file2", "res2"]
    assert shown(assistant("", one, two), results[1]) == ["file1", "file2", "res2"]
    assert shown(assistant("", one), assistant("", two), results[1]) == ["file1", "file2", "res2"]


@pytest.mark.parametrize("name", ["gemma-4", "mistral-medium-3.5", "minimax-m2", "gpt-oss"])
@pytest.mark.parametrize("between", [user, assistant])
def test_a_result_that_comes_after_another_turn_is_shown(name, between):
    history = [user("T1X"), assistant("", call()), between("T2X"), result("T3X")]
    text = render_text(template_renderer(name), *history, tools=[TOOL])
    assert re.findall(r"T\dX", text) == ["T1X", "T2X", "T3X"]


@pytest.mark.parametrize("name", [name for name in all_template_names() if name not in WITHOUT_RESULTS])
@pytest.mark.parametrize("thinks", [False, True])
def test_text_beside_a_call_does_not_change_how_the_next_reply_opens(name, thinks):
    def after_result(said):
        history = [user("a"), assistant(said, call()), result("T1X")]
        fields = {"tools": [TOOL], "chat_template_kwargs": {"enable_thinking": thinks}}
        return render_text(template_renderer(name), *history, **fields).partition("T1X")[2]

    assert after_result("Let me look.") == after_result(parts("Let me", "look.")) == after_result("")


def test_gemma_4_gets_a_turn_in_the_order_that_it_was_written():
    history = [user("a"), assistant("Let me look.", call(), reasoning="Hm"), result("found")]
    assert render_text(template_renderer("gemma-4"), *history, tools=[TOOL]).endswith(
        "<|turn>model\n<|channel>thought\nHm\n<channel|>Let me look."
        '<|tool_call>call:read{path:<|"|>a.py<|"|>}<tool_call|>'
        '<|tool_response>response:read{value:<|"|>found<|"|>}<tool_response|>'
    )


def test_kimi_gets_its_own_form_of_call_id():
    name = "kimi-k2.5"

    def ids(*given):
        turns = [each for id_ in given for each in (assistant("", call(id_, name="grep")), result("r", id_))]
        return re.findall(
            r"call_\d|functions\.grep:\d", render_text(template_renderer(name), user("a"), *turns)
        )

    assert ids("call_7", "call_8") == ["functions.grep:0"] * 2 + ["functions.grep:1"] * 2
    assert ids("functions.grep:5") == ["functions.grep:5"] * 2


@pytest.fixture(scope="module")
def seeing():
    return tiny_renderer(model={"config": {"vision_config": {}}})


def test_an_image_is_known_by_its_data_and_never_by_a_clients_name_for_it(seeing):
    other = {"type": "image_url", "image_url": {"url": "data:image/png;base64,BBBB"}}
    plain, named, forged = (
        render(seeing, user(parts("What?", image)))
        for image in (IMAGE, IMAGE | {"uuid": "pic-1"}, other | {"uuid": "pic-1"})
    )
    assert named == plain
    assert len(plain.ids) > 128  # routing sees only whole blocks
    assert forged.ids != named.ids
    later = render(seeing, user(parts("What?", IMAGE | {"uuid": "pic-2"})), assistant("A cat."), user("Why?"))
    assert later.ids[: len(plain.ids)] == plain.ids


@pytest.mark.parametrize(
    "medium",
    [
        {"type": "image_url", "image_url": {}},
        {"type": "image_url", "image_url": {"url": "", "detail": "low"}},
        {"type": "image_embeds", "image_embeds": None},
        {"type": "video_url", "video_url": {"url": None}},
    ],
)
def test_a_name_cannot_stand_for_a_medium(seeing, medium):
    with pytest.raises(RequestError, match="without its data"):
        render(seeing, user(parts("What?", medium | {"uuid": "pic-1"})), tools=[TOOL])
