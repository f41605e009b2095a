"""The one way to every model."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from chordal.config.settings import Settings
from chordal.core.errors import (
    ChordalError,
    Code,
    InvalidInput,
    TaskFailed,
    Unavailable,
    Unreachable,
)
from chordal.core.limits import Usage
from chordal.core.messages import ModelRequest, files_in, readable, without_data
from chordal.core.model import ModelReply, ModelSettings, OnText
from chordal.llm import cost, text_calls, wire
from chordal.llm.address import Address, locate
from chordal.llm.failures import Failure, blame_files
from chordal.llm.local import process
from chordal.llm.protocols import LLAMA_CPP, ONCE, Api, Completion, Target, Tokens
from chordal.llm.reply import normalise
from chordal.llm.token_provider import TokenProvider

if TYPE_CHECKING:
    from chordal.llm.transport import Transport


MAX_CAUSE = 600
WAYS = """\
  --model local     a small model on this machine, for trying things out
  --model NAME      with OPENAI_API_KEY or ANTHROPIC_API_KEY, or OPENAI_BASE_URL for other servers
  CHORDAL_MODEL     the same for every task, in the environment or in .env
  model: NAME       in a request, or in an agent in chordal.yaml"""


@dataclass
class _Model:
    name: str
    entry: ModelSettings
    id: str
    """The provider's name for it."""
    address: Address
    """A local model's changes each time that its server starts."""
    local: bool = False
    quirks: frozenset[str] = frozenset()
    """What this server has been found to refuse."""
    longest_reply: int = cost.LONGEST_REPLY

    @cached_property
    def api(self) -> Api:
        return cast(Api, import_module(f"chordal.llm.protocols.{self.address.api}"))

    @cached_property
    def author(self) -> str:
        """The tag on its reasoning, which no other model, server or protocol can read."""
        return f"{self.address.api}:{self.id}@{self.address.host}"

    @cached_property
    def authors(self) -> tuple[str, str]:
        """The tags that it can read. Where the real model is not known, a tag names the entry."""
        return self.author, f"{self.address.api}:{self.name}"

    def target(self, quirks: frozenset[str]) -> Target:
        return Target(self.id, self.address.host, self.entry.options, quirks)

    def prompt(self, request: ModelRequest, body: bytes) -> cost.Prompt:
        if not request.has_files:
            return cost.Prompt(body)
        bare = replace(request, messages=without_data(request.messages))
        tokens = sum(each.tokens for each in files_in(request.messages))
        return cost.Prompt(self.api.encode(bare, self.target(self.quirks)), tokens)

    @cached_property
    def listing(self) -> cost.Listing:
        if self.local:
            return cost.Listing(process.CONTEXT, lambda *_: 0.0)
        return cost.look_up(self.id, self.address.url)

    @cached_property
    def settings(self) -> ModelSettings:
        context = self.entry.context or self.listing.context
        return self.entry.replace(context=context, api=self.address.api)

    @cached_property
    def tariff(self) -> cost.Tariff | None:
        return cost.flat(self.entry.price) if self.entry.price else self.listing.tariff


class Gateway:
    """`complete` and `close` run on one event loop. Any thread may call the other methods."""

    def __init__(self, settings: Settings, models: Mapping[str, ModelSettings]) -> None:
        self._settings = settings
        self._entries = models
        self._model = lru_cache(maxsize=1024)(self._describe)  # Requests may name any model.
        self._token_providers: dict[str, TokenProvider] = {}
        self._local = process.LocalServers()

    def warm(self) -> None:
        """Do the slow imports now, so that the first turn doesn't."""
        import_module("chordal.llm.transport")
        if self._account() or self._entries:
            cost.look_up("", "")

    async def close(self) -> None:
        self._local.close()
        await self._transport.close()

    def resolve(self, name: str | None) -> str:
        if not (name := name or self._settings.model):
            variable = self._account()
            lack = f"{variable} is set, but no model is named." if variable else "No model is set."
            listed = f"\nchordal.yaml has: {', '.join(self._entries)}" if self._entries else ""
            raise InvalidInput(f"{lack} Name a model in one of these ways:\n{WAYS}{listed}")
        self._model(name)
        return name

    def settings(self, name: str) -> ModelSettings:
        return self._model(name).settings

    def has_price(self, name: str) -> bool:
        return self._model(name).tariff is not None

    def estimate(self, request: ModelRequest) -> tuple[Usage, Usage]:
        model = self._model(request.model)
        request = readable(request, model.authors)
        prompt = model.prompt(request, model.api.encode(request, model.target(model.quirks))).tokens
        longest = cost.longest_reply(request, model.entry.options, cost.LONG_REPLY)
        tariff = model.tariff
        return cost.uncached(prompt, 1, tariff), cost.uncached(prompt, longest, tariff)

    def server(self, name: str) -> str:
        model = self._model(name)
        return "local" if model.local else str(model.address)

    async def complete(self, request: ModelRequest, on_text: OnText = None) -> ModelReply:
        """Make one attempt. Raises `Unavailable` where waiting may help, else `TaskFailed`.

        `on_text` runs on the loop, once for each network read that adds to the answer. An
        exception from it closes the stream and passes through.
        """
        model = self._model(request.model)
        request = readable(request, model.authors)
        in_text = model.entry.calls_in_text and bool(request.tools) and request.may_call
        answer = text_calls.AnswerStream(on_text, in_text) if on_text else None
        feed = answer.feed if answer else None
        if model.local:
            model.address = await asyncio.to_thread(self._local.address, model.id)
        body = model.api.encode(request, model.target(model.quirks))
        prompt = model.prompt(request, body)
        try:
            capped = await self._ask_capped(model, request, body, prompt, feed)
            completion = capped or await self._ask(model, request, body, feed)
        except Failure as failure:
            if prompt.file_tokens:
                blame_files(failure)
            error = _explained(failure, model)
            if failure.streamed:
                counted = Tokens(completion=failure.streamed)
                error.usage = cost.usage(counted, model.tariff, prompt.size, int)
            raise error from None

        if in_text:
            text_calls.extract(completion, request.tools)
        message, calls = normalise(completion, model.author)
        usage = cost.usage(
            completion.tokens, model.tariff, prompt.size, lambda: len(wire.encode(message))
        )
        if answer:
            answer.finish(message.text)
        cut_by_limit = capped is not None and completion.finish == "truncated"
        answered = wire.mended(completion.model[:200]) or model.id
        return ModelReply(message, calls, usage, completion.finish, cut_by_limit, answered)

    async def _ask_capped(
        self,
        model: _Model,
        request: ModelRequest,
        body: bytes,
        prompt: cost.Prompt,
        on_text: OnText,
    ) -> Completion | None:
        """Ask for a reply that the limits can pay for. None if the reply needs no cap, or if
        the server has a lower one."""
        # The Messages API is always sent a cap.
        usual = cost.LONG_REPLY if model.address.api == "messages" else model.longest_reply
        longest = cost.longest_reply(request, model.entry.options, usual)
        if not (cap := cost.cap(request.allowances, model.tariff, prompt, longest)):
            return None
        request = replace(request, max_tokens=cap)
        if (capped := model.api.encode(request, model.target(model.quirks))) == body:
            return None  # The entry's options forbid a cap.
        try:
            return await self._ask(model, request, capped, on_text)
        except Failure as failure:
            if not cost.is_refusal_of_cap(failure):
                raise
            cost.refuse_uncapped(cap, failure)
            if cap > cost.LONG_REPLY:
                model.longest_reply = cost.maximum_in(failure, cap)
        return None

    async def _ask(
        self, model: _Model, request: ModelRequest, body: bytes, on_text: OnText
    ) -> Completion:
        """Ask, and ask again without each thing that the server refuses and the protocol can
        do without."""
        target = model.target(model.quirks)
        while True:
            try:
                completion = await self._post(model, target, body, on_text)
            except Failure as failure:
                quirk = model.api.quirk(failure, request, target)
                if not quirk or quirk in target.quirks:
                    raise
                target = model.target(target.quirks | {quirk})
                body = model.api.encode(request, target)
            else:
                model.quirks |= {each for each in target.quirks if not each.startswith(ONCE)}
                if completion.server == LLAMA_CPP:
                    _allow_for_llama_cpp(model, request, completion)
                return completion

    async def _post(
        self, model: _Model, target: Target, body: bytes, on_text: OnText
    ) -> Completion:
        """Send the request with its credentials. A token that is refused is replaced once."""
        api, address, seconds = model.api, model.address, model.entry.timeout
        url, headers = address.url_of(api.PATH), api.headers(address.key, target)
        headers.update(address.headers)
        if not model.entry.token_provider:
            return await self._transport.post(url, headers, body, seconds, api.reader(), on_text)
        refused = None
        while True:
            token = await self._token_provider(model).token(refused)
            headers["authorization"] = f"Bearer {token}"
            try:
                reader = api.reader()
                return await self._transport.post(url, headers, body, seconds, reader, on_text)
            except Failure as failure:
                if refused or failure.status not in (401, 403):
                    failure.args = (str(failure).replace(token, "***"),)
                    raise
                refused = token

    def _token_provider(self, model: _Model) -> TokenProvider:
        reference = model.entry.token_provider or ""
        if reference not in self._token_providers:
            folder, where = (
                self._settings.project_file.parent,
                f"models.{model.name}.token_provider",
            )
            self._token_providers[reference] = TokenProvider(reference, folder, where)
        return self._token_providers[reference]

    @cached_property
    def _transport(self) -> "Transport":
        from chordal.llm.transport import Transport

        return Transport()

    def _account(self) -> str | None:
        """The first variable that is set among those that give a server."""
        names = ("openai_api_key", "openai_base_url", "anthropic_api_key", "anthropic_base_url")
        return next((name.upper() for name in names if getattr(self._settings, name)), None)

    def _describe(self, name: str) -> _Model:
        entry = self._entries.get(name) or ModelSettings()
        id = entry.model or name
        if not entry.base_url and (repository := process.repository(id)):
            return _Model(name, entry, repository, Address("http://127.0.0.1"), local=True)
        return _Model(name, entry, id, locate(name, entry, self._settings))


def _allow_for_llama_cpp(model: _Model, request: ModelRequest, completion: Completion) -> None:
    """Tell the protocol which server this is, and mark a reply that a limit cut off. On
    Responses, llama.cpp calls every reply complete."""
    model.quirks |= {LLAMA_CPP}
    tokens, context = completion.tokens, model.entry.context
    cap = request.max_tokens or cost.cap_in(model.entry.options)
    at_limit = tokens.completion == cap or tokens.prompt + tokens.completion == context
    if at_limit and model.address.api == "responses":
        completion.finish = "truncated"


def _explained(failure: Failure, model: _Model) -> ChordalError:
    cause = model.address.redact(wire.mended(str(failure)))
    cause = "".join(c if c.isprintable() else " " for c in " ".join(cause[:10_000].split()))
    if len(cause) > MAX_CAUSE:
        cause = cause[:MAX_CAUSE] + "..."
    # A local server that has died is started again by the next attempt.
    kind = Unavailable if model.local and failure.kind is Unreachable else failure.kind
    error = kind(f"Model {model.name[:200]!r} at {model.address}: {cause}")
    if kind is TaskFailed:
        error.code = Code.MODEL_ERROR
    if isinstance(error, Unavailable):
        error.retry_after = failure.retry_after
    return error
