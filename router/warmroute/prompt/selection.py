"""Loads a model's formats, and chooses the one that renders a request."""

import logging
import os.path
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from warmroute.errors import RequestError, SetupError
from warmroute.prompt.control import ControlStrings, find_control_strings
from warmroute.prompt.encoding.encoder import PromptEncoder
from warmroute.prompt.jinja.fitting import fit_traits
from warmroute.prompt.jinja.probes import find_traits
from warmroute.prompt.jinja.template import ChatTemplate
from warmroute.prompt.jinja.thinking import fit_thinking
from warmroute.prompt.messages.chat import TemplateTraits
from warmroute.prompt.messages.normalize import REFUSED_ARGUMENTS
from warmroute.prompt.model.checkpoint import Checkpoint
from warmroute.prompt.model.files import read_template
from warmroute.prompt.renderers import in_code, kimi_k3
from warmroute.prompt.renderers.base import Format
from warmroute.prompt.renderers.remote_code import OwnCode, RemoteCodeFormat
from warmroute.prompt.renderers.requested import RequestedFormat
from warmroute.prompt.renderers.templated import Prepare, TemplatedFormat
from warmroute.prompt.tokenizers.own_tokenizer import own_code_file
from warmroute.request import Conversation
from warmroute.settings import RenderSettings

_log = logging.getLogger(__name__)
_CHAT_VARIABLES = frozenset({"messages", "tools", "documents", "add_generation_prompt"})
_INLINE_ROLES = {"keep": frozenset({"system", "developer"}), "fold": frozenset[str]()}
_FITTED_REVISION = 2  # of a template whose prompts are changed by fitting.py or thinking.py
# Of one with thoughts sought in replies, text put before calls, or a strong default effort.
_REFITTED_REVISION = 3


class Selection:
    """A template is taken from the request, the server, the processor or the tokenizer, in that order.

    A renderer in code (Kimi-K3's, or the checkpoint's own) is used only if none of them has one.
    """

    def __init__(self, settings: RenderSettings, checkpoint: Checkpoint) -> None:
        if refused := sorted(REFUSED_ARGUMENTS.intersection(settings.default_chat_template_kwargs)):
            raise SetupError(f"--default-chat-template-kwargs cannot set {refused[0]}.")
        self._settings = settings
        self._checkpoint = checkpoint
        # Template variables that come from the operator or the model's files, and so may hold control tokens.
        self._trusted = checkpoint.special_tokens | settings.default_chat_template_kwargs
        self.server_template = _server_template(settings.chat_template, checkpoint)
        self.family = in_code.family_of(checkpoint)
        self.controls = ControlStrings(self._control_strings())
        # The control strings that stay text in content. None if the operator lets them become tokens.
        self.protected = self.controls if settings.control_tokens_in_content == "text" else None
        self.encoder = PromptEncoder(
            checkpoint.vocabulary,
            self.protected.strings if self.protected else frozenset(),
            cache_bytes=settings.prompt_cache_mib * 1024**2,
            fast=settings.fast_engines,
        )
        self._code_file = own_code_file(checkpoint.tokenizer_files)
        self._code = self._load_code()
        self.has_own_code = self._code is not None
        self.templates: list[ChatTemplate] = []
        self.gaps: dict[str, None] = {}  # an ordered set; see `Renderer.gaps`
        self.plain, self.with_tools = self._formats()

    def as_configured(self, traits: TemplateTraits) -> TemplateTraits:
        """Applies --system-messages, which overrides what probing found."""
        roles = _INLINE_ROLES.get(self._settings.system_messages)
        return traits if roles is None else replace(traits, inline_roles=roles)

    def choose(self, conversation: Conversation) -> Format:
        if conversation.chat_template is not None:
            return self._requested(conversation.chat_template)
        chosen = self.with_tools if conversation.tools else self.plain
        if chosen is None:
            raise RequestError(self.why_no_chat(), param="messages")
        return chosen

    def why_no_chat(self) -> str:
        if self._code_file and not self._settings.trust_remote_code:
            return (
                f"The model has no chat template; pass --chat-template, or --trust-remote-code if its own "
                f"{self._code_file} renders chat."
            )
        if names := sorted(self._checkpoint.templates):
            return f"The model has no default chat template; pass one of --chat-template {', '.join(names)}."
        return "The model has no chat template in its files; pass --chat-template."

    def _control_strings(self) -> frozenset[str]:
        checkpoint = self._checkpoint
        sources = [
            *checkpoint.templates.values(),
            checkpoint.processor_template or "",
            self.server_template or "",
        ]
        if self.family or not any(sources):  # no template shows which added tokens are markup
            sources = list(checkpoint.vocabulary.added_tokens)
        return find_control_strings(checkpoint, sources)

    def _load_code(self) -> OwnCode | None:
        if not (self._code_file and self._settings.trust_remote_code) or self._has_known_k3_renderer():
            return None
        code = OwnCode(self._settings)
        return code if code.renders_chat else None

    def _has_known_k3_renderer(self) -> bool:
        checkpoint = self._checkpoint
        return (
            checkpoint.model_type in kimi_k3.MODEL_TYPES
            and checkpoint.tokenizer_files.path(kimi_k3.RENDERER_FILE) is not None
            and kimi_k3.renderer_revision(checkpoint) in kimi_k3.KNOWN_RENDERERS.values()
        )

    def _formats(self) -> tuple[Format | None, Format | None]:
        """Returns the format for requests without tools, and the one for requests with them."""
        checkpoint, defaults = self._checkpoint, self._settings.default_chat_template_kwargs
        if self.family and self.server_template is None:
            coded = in_code.load_format(self.family, checkpoint, self.encoder, defaults)
            return coded, coded
        named, processor = checkpoint.templates, checkpoint.processor_template
        # vLLM passes over the processor's template when there are tools.
        plain_source = self.server_template or processor or named.get("default")
        tools_source = self.server_template or named.get("tool_use") or named.get("default") or processor
        if not tools_source:
            native = None if named else self._native()
            return native, native
        probed = {
            source: self._probed(source) for source in dict.fromkeys((plain_source, tools_source)) if source
        }
        plain = self._templated(*probed[plain_source], with_tools=False) if plain_source else None
        with_tools = self._templated(*probed[tools_source], with_tools=True)
        if self._code is None and self._has_override():
            _log.warning(
                "%s prepares tools for the template, so workers will render requests that have tools. "
                "Pass --trust-remote-code to render them here.",
                self._code_file,
            )
            with_tools.is_exact = False
        return plain, with_tools

    def _has_override(self) -> bool:
        """Whether the checkpoint's tokenizer class has an `apply_chat_template` of its own."""
        if self._code_file is None or self._checkpoint.model_type in kimi_k3.MODEL_TYPES:
            return False
        return "def apply_chat_template" in (self._checkpoint.tokenizer_files.text(self._code_file) or "")

    def _native(self) -> Format | None:
        checkpoint, defaults = self._checkpoint, self._settings.default_chat_template_kwargs
        if self._code:
            return RemoteCodeFormat(self._code, checkpoint, defaults)
        if checkpoint.model_type in kimi_k3.MODEL_TYPES:
            return kimi_k3.KimiK3Format(checkpoint, self.encoder, defaults)
        return None

    def _probed(self, source: str) -> tuple[ChatTemplate, TemplateTraits]:
        template = ChatTemplate(source, self.protected, self._trusted, self._settings.fast_engines)
        self.templates.append(template)
        return template, self.as_configured(find_traits(template))

    def _templated(
        self, template: ChatTemplate, traits: TemplateTraits, *, with_tools: bool
    ) -> TemplatedFormat:
        thinking, has_strong_default = fit_thinking(template, traits)
        fixed_roles = self._settings.system_messages != "auto"
        fit = fit_traits(template, thinking, with_tools=with_tools, fixed_roles=fixed_roles)
        self.gaps |= dict.fromkeys(fit.gaps)
        prepare = self._preparer(template.variables)
        templated = TemplatedFormat(
            template, fit.traits, self._checkpoint.vocabulary, self.encoder, prepare, fit.known_flaws
        )
        templated.unshown_of_calls = fit.unshown_of_calls
        seeks_thoughts = template.thoughts or thinking.prefill_skips_thought
        if seeks_thoughts or has_strong_default or fit.traits.text_before_calls:
            templated.revision = _REFITTED_REVISION
        elif fit.changes_prompts or thinking != traits:
            templated.revision = _FITTED_REVISION
        if self._code:
            templated.fingerprint += self._code.fingerprint
        return templated

    def _requested(self, source: str) -> Format:
        if not self._settings.trust_request_chat_template:
            problem = "A request cannot bring its own chat_template without --trust-request-chat-template."
            raise RequestError(problem, param="chat_template")
        source = self._checkpoint.templates.get(source, source)
        known = frozenset().union(*(template.variables for template in self.templates))
        return RequestedFormat(source, self.protected, self._trusted, self.encoder, self._preparer(known))

    def _preparer(self, variables: frozenset[str]) -> Prepare | None:
        if self._code is None or not self._code.uses_templates:
            return None
        # Special tokens are not read back from the code, since they would lose their marks and count as
        # content.
        names = (variables | _CHAT_VARIABLES) - self._checkpoint.special_tokens.keys()
        return partial(self._code.prepare, names, self._settings.default_chat_template_kwargs)


def _server_template(given: str | None, checkpoint: Checkpoint) -> str | None:
    if given is None:
        return None
    if given in checkpoint.templates:
        return checkpoint.templates[given]
    if os.path.isfile(given):
        return read_template(Path(given))
    if "{{" not in given and "{%" not in given:
        raise SetupError(
            f"--chat-template {given!r} is not a file, Jinja text, or one of the model's templates."
        )
    return given
