"""Which model a request tries next, when one cannot answer."""

from warmroute.errors import Fault, LongWaitError, RequestError, without_frames
from warmroute.gateway.models.catalog import Catalog, Choice
from warmroute.request import TOKEN_ID_OPTIONS, PlainPrompts, Request, WorkerRoute
from warmroute.tenants.access import Tenant

_CANNOT_ANSWER = frozenset(
    {Fault.UNAVAILABLE, Fault.OVERLOADED, Fault.CONTEXT_OVERFLOW, Fault.WORKER_FAILED, Fault.NO_CREDIT}
)
_TENANT_LIMITS = frozenset({Fault.RATE_LIMITED, Fault.BUDGET_SPENT})


class ModelChain:
    """One request's model, and that model's fallbacks."""

    def __init__(self, catalog: Catalog, tenant: Tenant, *, falls_back: bool = True) -> None:
        self.failures: list[tuple[Choice, RequestError]] = []
        self._catalog = catalog
        self._tenant = tenant
        self._falls_back = falls_back
        self._choices: list[Choice] = []
        # Models that were left for a long wait. They are tried again last, since waiting beats no answer.
        self._busy: list[Choice] = []

    @property
    def has_next(self) -> bool:
        return len(self.failures) + 1 < len(self._choices)

    def current(self, request: Request) -> Choice:
        """Call it with each new parse of the request, since an alias fills in its defaults."""
        first = self._catalog.choose(request, self._tenant)
        if not self._choices:
            fallbacks = self._catalog.fallbacks(first, self._tenant) if self._falls_back else []
            self._choices = [first] if not fallbacks or _is_for_one_model(request) else [first, *fallbacks]
        return self._current

    @property
    def _current(self) -> Choice:
        return [*self._choices, *self._busy][len(self.failures)]

    def move_on(self, error: RequestError) -> bool:
        """Whether there is another model to try. A fallback that refuses the request is passed over too."""
        is_first = not self.failures
        if (
            len(self._choices) < 2
            or (error.fault in _TENANT_LIMITS and not self._busy)
            or (is_first and error.fault not in _CANNOT_ANSWER)
        ):
            self.failures.clear()  # so that the client hears this error, and no earlier one
            return False
        if isinstance(error, LongWaitError):
            self._busy.append(self._current)
        self.failures.append((self._current, without_frames(error)))
        return len(self.failures) < len(self._choices) + len(self._busy)


def _is_for_one_model(request: Request) -> bool:
    """Token ids would mean other text to another model, and its vectors cannot be compared with ours."""
    if request.route is WorkerRoute.EMBEDDINGS:
        return True
    prompts = request.input.prompts if isinstance(request.input, PlainPrompts) else []
    return any(isinstance(prompt, list) for prompt in prompts) or any(
        map(request.options.get, TOKEN_ID_OPTIONS)
    )
