"""A checkpoint's own Python, run through transformers under --trust-remote-code."""

import json
import threading
from typing import Any

from warmroute.errors import RequestError
from warmroute.prompt.encoding.ids import Encoded
from warmroute.prompt.messages.chat import Chat, TemplateTraits
from warmroute.prompt.model.checkpoint import Checkpoint
from warmroute.prompt.model.files import first_line
from warmroute.prompt.renderers import kimi_k3
from warmroute.prompt.renderers.base import EncodeOptions, Format
from warmroute.prompt.tokenizers.own_tokenizer import load_own_tokenizer, source_digest
from warmroute.request import JsonObject
from warmroute.settings import RenderSettings

_CAPTURED = "WARMROUTE_VARIABLES"
_PRINTED_FIELD = '{% if NAME is defined and NAME is not callable %}"NAME": {{ NAME | tojson }}, {% endif %}'


class OwnCode:
    """The checkpoint's tokenizer object. It may not be thread-safe, so calls hold a lock."""

    def __init__(self, settings: RenderSettings) -> None:
        self._tokenizer = load_own_tokenizer(settings)
        self.renders_chat = not self._tokenizer.apply_chat_template.__module__.startswith("transformers.")
        self.fingerprint = source_digest(self._tokenizer)
        self._lock = threading.Lock()
        self.uses_templates = self.renders_chat and self._prints_a_template()

    def _prints_a_template(self) -> bool:
        try:
            text = self.apply([{"role": "user", "content": "Alpha"}], chat_template=_CAPTURED, tokenize=False)
        except RequestError:
            return False
        return bool(text == _CAPTURED)

    def apply(self, messages: list[JsonObject], **options: Any) -> Any:
        try:
            with self._lock:
                # Copied, since such code often edits its input.
                messages, options = json.loads(json.dumps([messages, options]))
                return self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:
            problem = f"The model's own renderer refused the request: {first_line(error)}"
            raise RequestError(problem, param="messages") from error

    def prepare(self, names: frozenset[str], defaults: JsonObject, variables: JsonObject) -> JsonObject:
        """Returns the template variables as the checkpoint's code would change them before rendering.

        We give the code a template that prints these `names` as JSON. The real template then still runs in
        our sandbox, with marks.
        """
        fields = "".join(_PRINTED_FIELD.replace("NAME", name) for name in sorted(names))
        printer = f'{_CAPTURED}{{ {fields}"": null}}'
        options = {name: value for name, value in (defaults | variables).items() if name != "messages"}
        text = self.apply(variables["messages"], **options, chat_template=printer, tokenize=False)
        if not (isinstance(text, str) and text.startswith(_CAPTURED)):
            return variables  # the code did not use our template for this request
        prepared: JsonObject = json.loads(text.removeprefix(_CAPTURED))
        return variables | {name: value for name, value in prepared.items() if value != defaults.get(name)}


class RemoteCodeFormat(Format):
    name = "remote-code"
    revision = 1
    unshown = frozenset()  # as far as we know

    def __init__(self, code: OwnCode, checkpoint: Checkpoint, defaults: JsonObject) -> None:
        self._is_k3 = checkpoint.model_type in kimi_k3.MODEL_TYPES
        self.traits = kimi_k3.TRAITS if self._is_k3 else TemplateTraits()
        self.fingerprint = code.fingerprint
        self._code = code
        self._size = checkpoint.vocabulary.size
        self._defaults = defaults

    def encode(self, chat: Chat, options: EncodeOptions) -> Encoded:
        arguments = self._defaults | chat.arguments
        if self._is_k3:
            arguments |= kimi_k3.thinking_options(self._defaults, chat.arguments) | kimi_k3.constraints(chat)
            if chat.continue_final_message:
                raise RequestError(
                    "This model's own renderer has no prefill.", param="continue_final_message"
                )
        if chat.continue_final_message:
            arguments["continue_final_message"] = True
        arguments |= {
            "add_generation_prompt": chat.add_generation_prompt,
            "tokenize": True,
            "return_dict": False,
        }
        ids = self._code.apply(chat.messages, tools=chat.tools, **arguments)
        if hasattr(ids, "keys"):
            ids = ids["input_ids"]
        if not isinstance(ids, list) or not all(type(id_) is int and 0 <= id_ < self._size for id_ in ids):
            raise RequestError("The model's own renderer gave ids outside its vocabulary.", param="messages")
        return Encoded.of(ids)

    def unbilled_tokens(self, chat: Chat) -> int:
        return kimi_k3.OPENER_TOKENS if self._is_k3 and chat.add_generation_prompt else 0

    def suits_canary(self, chat: Chat) -> bool:
        return self._is_k3  # vLLM runs no other checkpoint's renderer
