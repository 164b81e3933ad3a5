"""A checkpoint's own Python, run through transformers under --trust-remote-code."""

import inspect
import json
import threading
from pathlib import Path
from typing import Any

import xxhash

from warmroute.errors import RequestError, SetupError
from warmroute.prompt.chat import Chat, Traits
from warmroute.prompt.checkpoint import Checkpoint
from warmroute.prompt.encoder import Encoded
from warmroute.prompt.files import first_line
from warmroute.prompt.renderers import kimi_k3
from warmroute.prompt.renderers.base import Format, encoded
from warmroute.request import JsonObject
from warmroute.settings import RenderSettings

_CAPTURED = "WARMROUTE_VARIABLES"
_PRINTED_FIELD = '{% if NAME is defined and NAME is not callable %}"NAME": {{ NAME | tojson }}, {% endif %}'


def own_code_file(checkpoint: Checkpoint) -> str | None:
    """The file of the checkpoint's own tokenizer class, if it names one."""
    auto_map = (checkpoint.tokenizer_files.json("tokenizer_config.json") or {}).get("auto_map")
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    names = [name for name in (classes if isinstance(classes, list) else [classes]) if isinstance(name, str)]
    file = f"{names[-1].rpartition('.')[0]}.py" if names else None
    return file if file and ("--" in file or checkpoint.tokenizer_files.path(file)) else None


class OwnCode:
    """The checkpoint's tokenizer object. It makes no promise about threads, so calls take turns."""

    def __init__(self, settings: RenderSettings) -> None:
        try:
            from transformers import AutoTokenizer, PreTrainedTokenizerBase
        except ImportError as error:
            raise SetupError("--trust-remote-code needs: pip install 'warmroute[remote-code]'") from error
        source = settings.tokenizer or settings.model
        revision = None if settings.tokenizer else settings.revision
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                source, revision=revision, trust_remote_code=True
            )
        except Exception as error:  # the checkpoint's code can raise anything
            raise SetupError(f"The tokenizer code of {source} failed to load: {first_line(error)}") from error
        kind = type(self._tokenizer)
        self.renders_chat = kind.apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template
        self.fingerprint = _source_digest(Path(inspect.getfile(kind)))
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
        """The variables of these names that the code would hand to a template.

        It is given a template that prints them, so that the real one still runs under our guard.
        """
        fields = "".join(_PRINTED_FIELD.replace("NAME", name) for name in sorted(names))
        printer = f'{_CAPTURED}{{ {fields}"": null}}'
        options = {name: value for name, value in (defaults | variables).items() if name != "messages"}
        text = self.apply(variables["messages"], **options, chat_template=printer, tokenize=False)
        if not (isinstance(text, str) and text.startswith(_CAPTURED)):
            return variables  # the code has its own way with this request
        prepared: JsonObject = json.loads(text.removeprefix(_CAPTURED))
        return variables | {name: value for name, value in prepared.items() if value != defaults.get(name)}


class RemoteCodeFormat(Format):
    name = "remote-code"
    revision = 1

    def __init__(self, code: OwnCode, checkpoint: Checkpoint, defaults: JsonObject) -> None:
        self._is_k3 = checkpoint.model_type in kimi_k3.MODEL_TYPES
        self.traits = kimi_k3.TRAITS if self._is_k3 else Traits()
        self.fingerprint = code.fingerprint
        self._code = code
        self._size = checkpoint.vocabulary.size
        self._defaults = defaults

    def encode(self, chat: Chat) -> Encoded:
        options = self._defaults | chat.arguments
        if self._is_k3:
            options |= kimi_k3.thinking_options(self._defaults, chat.arguments)
            options |= {"tool_choice": chat.tool_choice, "response_format": chat.response_format}
            if chat.continue_final_message:
                raise RequestError(
                    "This model's own renderer has no prefill.", param="continue_final_message"
                )
        if chat.continue_final_message:
            options["continue_final_message"] = True
        options |= {
            "add_generation_prompt": chat.add_generation_prompt,
            "tokenize": True,
            "return_dict": False,
        }
        ids = self._code.apply(chat.messages, tools=chat.tools, **options)
        if hasattr(ids, "keys"):
            ids = ids["input_ids"]
        if not isinstance(ids, list) or not all(type(id_) is int and 0 <= id_ < self._size for id_ in ids):
            raise RequestError("The model's own renderer gave ids outside its vocabulary.", param="messages")
        return encoded(ids)

    def unbilled_tokens(self, chat: Chat) -> int:
        return kimi_k3.OPENER_TOKENS if self._is_k3 and chat.add_generation_prompt else 0

    def suits_canary(self, chat: Chat) -> bool:
        return self._is_k3  # vLLM runs no other checkpoint's renderer


def _source_digest(module: Path) -> str:
    """Of the class's file and of those that it imports from beside it."""
    from transformers.dynamic_module_utils import get_relative_import_files

    files = sorted({module, *map(Path, get_relative_import_files(module))})
    return xxhash.xxh3_128_hexdigest("\0".join(file.read_text("utf-8-sig") for file in files).encode())
