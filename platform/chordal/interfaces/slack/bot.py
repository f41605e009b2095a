"""The Slack process: what a message or a click leads to, and emptying its mailbox.

An event is acknowledged when its handler returns, so a task is in the ledger by then. Whatever
may take longer than Slack's three seconds goes to another thread.
"""

import logging
import re
import signal
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from slack_bolt import App
from slack_bolt.adapter.socket_mode import SocketModeHandler
from slack_sdk import WebClient
from slack_sdk.errors import SlackApiError
from slack_sdk.http_retry.builtin_handlers import RateLimitErrorRetryHandler

from chordal import concurrency
from chordal.client import Client
from chordal.config.project import Project
from chordal.config.redaction import find_secrets, screen_logs
from chordal.config.settings import Settings, variable, withhold
from chordal.core.errors import ChordalError, Conflict, InvalidInput, NotFound, Unavailable
from chordal.core.notice import Follow
from chordal.core.task import Request, State
from chordal.interfaces.slack import commands, files, messages
from chordal.interfaces.slack.commands import Commands
from chordal.interfaces.slack.messages import (
    DAY,
    THREAD_SECONDS,
    Poster,
    Thread,
    translating_errors,
)

logger = logging.getLogger(__name__)

_WRITTEN = (None, "thread_broadcast", "file_share")
"""The subtypes of a new message from a person. An edit, for one, starts nothing."""
_ENDED = (State.SUCCEEDED, State.FAILED, State.CANCELLED)
MAX_QUEUED = 10
"""How many of a thread's last tasks are searched for the one under way."""


@dataclass(frozen=True)
class Message:
    user: str
    text: str
    ts: str
    thread: Thread
    files: Sequence[dict[str, Any]] = ()
    """As Slack describes them."""

    @property
    def key(self) -> str:
        """The same in a redelivery, and in the two events that one mention causes."""
        return f"{self.thread.channel}/{self.ts}"


class Bot:
    def __init__(
        self,
        client: Client,
        project: Project,
        poster: Poster,
        user_id: str,
        threads: Executor,
        web: WebClient,
    ) -> None:
        self._web = web
        self._client, self._poster, self._threads = client, poster, threads
        self._mailbox = poster.mailbox
        self._settings = project.config.slack
        self._commands = Commands(project).by_name
        self._mention = re.compile(rf"<@{re.escape(user_id)}(\|[^>]*)?>[:,]?")

    def on_message(self, event: dict[str, Any]) -> None:
        if event.get("bot_id") or event.get("subtype") not in _WRITTEN or event.get("edited"):
            return
        text, mentions = self._mention.subn("", event.get("text") or "")
        thread = Thread(event["channel"], event.get("thread_ts") or event["ts"])
        message = Message(
            event.get("user", ""),
            messages.unescape(text).strip(),
            event["ts"],
            thread,
            event.get("files") or (),
        )
        addressed = bool(mentions) or event.get("channel_type") == "im"
        posted = self._poster.holds_in(thread)
        listed = message.user in self._settings.users
        if addressed or posted:
            holds = commands.waiting(self._client, posted, message.ts)
            if choice := commands.read(message.text, holds):
                if self._is_new(message, "decision"):
                    self._later(message, self._decide_by_reply, message, choice, posted)
                return
        if not addressed:
            if (
                listed
                and (message.text or message.files)
                and concurrency.run(self._mailbox.recall(f"thread:{thread.address}"))
            ):
                self._start(message)
        elif not listed:
            if self._is_new(message, "refusal"):
                refusal = f"You may not give me tasks: {message.user} is not in `slack.users`."
                self._later(message, self._poster.say, thread, refusal)
        elif message.files:
            self._start(message)
        elif (words := message.text.split() or ["help"])[0].lower() in self._commands:
            if self._is_new(message, "command"):
                self._later(message, self._run_command, message, words)
        else:
            self._start(message)

    def on_click(self, body: dict[str, Any]) -> None:
        action, user, channel = body["actions"][0], body["user"]["id"], body["channel"]["id"]
        posted = body["message"]
        thread = Thread(channel, posted.get("thread_ts", ""))
        choice = commands.Choice(action["action_id"], (action["value"],))
        message = Message(user, "", action["action_ts"], thread)

        def decide() -> None:
            try:
                commands.decide(self._client, self._settings, choice, user)
            except ChordalError as error:
                self._poster.say_privately(thread, user, str(error))
                if not isinstance(error, Conflict):
                    return
            self._poster.show_decision(channel, posted["ts"], action["value"])

        if self._is_new(message, "decision"):
            self._later(message, decide)

    def _is_new(self, message: Message, taken_as: str) -> bool:
        """Note the message, and say whether this is its first delivery.

        Without this, a "yes" that is delivered twice could approve the next hold too.
        """
        return concurrency.run(
            self._mailbox.remember(f"seen:{message.key}", "as", taken_as, 2 * DAY)
        )

    def _start(self, message: Message) -> None:
        if self._is_new(message, "task"):
            try:
                self._submit(message)
            except InvalidInput as error:
                self._later(message, self._poster.say, message.thread, str(error))
        elif concurrency.run(self._mailbox.recall(f"seen:{message.key}")).get("as") == "task":
            with suppress(InvalidInput):  # We may have died half-way. The task's id is the same.
                self._submit(message)

    def _submit(self, message: Message) -> None:
        thread, settings = message.thread, self._settings
        task_id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"slack:{message.key}"))
        fields = {
            "prompt": message.text,
            "agent": settings.agent,
            "tenant": settings.tenant,
            "conversation": f"slack:{thread.address}",
            "context": {"slack": {"user": message.user, "channel": thread.channel}},
        }
        try:
            self._client.task(task_id)
        except NotFound:
            if self._steer(message, f"slack:{thread.address}"):
                return
            with ExitStack() as cleanup:
                fetched = [files.fetch(self._web, each, cleanup) for each in message.files]
                request = Request.parse({**fields, "files": fetched}, "The task")
                self._client.submit_request(request, task_id)
        if message.ts == thread.ts:  # In a thread that people began, they talk among themselves.
            concurrency.run(
                self._mailbox.remember(f"thread:{thread.address}", "ours", "", THREAD_SECONDS)
            )
        concurrency.run(self._mailbox.follow(task_id, thread.address))

    def _steer(self, message: Message, conversation: str) -> bool:
        """Say the message to its writer's task under way. False if it must be a new task."""
        if message.files or message.ts == message.thread.ts:
            return False
        seen = f"seen:{message.key}"  # A redelivery goes to the same task, even if it has ended.
        if task_id := self._under_way(conversation, message.user):
            concurrency.run(self._mailbox.remember(seen, "to", task_id, 2 * DAY))
        if not (task_id := concurrency.run(self._mailbox.recall(seen)).get("to")):
            return False
        holds = self._client.holds(task_id=task_id)
        try:
            self._client.say(task_id, message.text, message.user, key=message.key)
        except (Conflict, NotFound):
            return False
        posted = self._poster.holds_in(message.thread)
        for hold in holds:
            if ts := posted.get(hold.id):
                self._later(
                    message, self._poster.show_decision, message.thread.channel, ts, hold.id
                )
        return True

    def _under_way(self, conversation: str, user: str) -> str | None:
        """Return the user's held task, or else the thread's last task if it is theirs.

        Capabilities trust a task's user, so nobody may steer another user's task.
        """
        try:
            said = self._client.transcript(conversation, self._settings.tenant, limit=MAX_QUEUED)
        except (NotFound, Unavailable):
            return None
        ids = [*dict.fromkeys(each.task_id for each in said if each.state not in _ENDED)]
        held = [id for id in ids[:1] if self._client.holds(task_id=id, limit=1)]
        for task_id in (*held, *ids[-1:]):
            context = self._client.task(task_id).task.request.context
            if context.get("slack", {}).get("user") == user:
                return task_id
        return None

    def _decide_by_reply(
        self, message: Message, choice: commands.Choice, posted: dict[str, str]
    ) -> None:
        decision = commands.decide(self._client, self._settings, choice, message.user)
        if ts := posted.get(decision.hold_id):
            self._poster.show_decision(message.thread.channel, ts, decision.hold_id)
        else:
            self._poster.say(message.thread, messages.decided(decision))

    def _run_command(self, message: Message, words: list[str]) -> None:
        answered = False
        for command in self._commands[words[0].lower()]:
            answer = command(words[1:], self._client, message.user)
            answered |= answer is not None
            if isinstance(answer, Follow):
                concurrency.run(self._mailbox.follow(answer.task_id, message.thread.address))
            elif answer is not None:
                self._poster.say(message.thread, answer)
        if not answered:
            self._submit(message)

    def _later(self, message: Message, work: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            try:
                return work(*arguments)
            except ChordalError as error:
                problem = str(error)
            except Exception:
                logger.exception("Handling the Slack message %s broke", message.key)
                problem = "Something broke. The log of `chordal slack` says what."
            try:
                return self._poster.say(message.thread, problem)
            except Unavailable as error:
                return logger.warning("%s It was to be told: %s", error, problem)

        self._threads.submit(run)


def serve(settings: Settings, bot_token: str, app_token: str, ready: Callable[[], object]) -> None:
    """Run the bot until SIGTERM or SIGINT."""
    project = Project.load(settings)
    secrets = find_secrets(settings, project)
    screen_logs(secrets)
    if not project.config.slack.users:
        logger.warning("Nobody may give tasks in Slack yet. List them under `slack.users`.")
    withhold("SLACK_BOT_TOKEN")  # Bolt warns that it ignores it.
    withhold("SLACK_CLIENT_ID")  # With it and its secret, Bolt drops our token for OAuth.
    url = variable("SLACK_API_URL") or WebClient.BASE_URL
    web, retrying = (WebClient(bot_token, base_url=url, timeout=10) for _ in range(2))
    # A reply has no mailbox to wait in, so it is retried after a rate limit.
    retrying.retry_handlers.append(RateLimitErrorRetryHandler(max_retry_count=3))
    identity = _check("SLACK_BOT_TOKEN", web.auth_test)
    with ExitStack() as cleanup:
        client = cleanup.enter_context(Client(settings))
        threads = cleanup.enter_context(ThreadPoolExecutor(8))
        bot = Bot(
            client, project, Poster(client, retrying, secrets), identity["user_id"], threads, web
        )
        handler = SocketModeHandler(_app(bot, web), app_token, web_client=web)
        cleanup.callback(handler.client.close)
        _check("SLACK_APP_TOKEN", handler.client.connect)
        stop = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        ready()
        poster = Poster(client, web, secrets)
        while not stop.is_set():
            try:
                if not concurrency.run(poster.mailbox.deliver(poster.notify)):
                    stop.wait(0.1)
            except ChordalError as error:
                logger.warning("%s", error)
                stop.wait(2)


def _check(name: str, attempt: Callable[[], Any]) -> Any:
    with translating_errors():
        try:
            return attempt()
        except SlackApiError as error:
            if error.response.status_code != 200:
                raise
            raise InvalidInput(f"Slack refused {name}: {error.response['error']}.") from None


def _app(bot: Bot, web: WebClient) -> App:
    app = App(
        client=web,
        process_before_response=True,  # So an event that fails is left for Slack to send again.
        request_verification_enabled=False,  # Only HTTP requests are signed.
    )

    @app.event("app_mention")
    @app.event("message")
    def message(event: dict[str, Any]) -> None:
        bot.on_message(event)

    @app.action("approved")
    @app.action("denied")
    def click(ack: Callable[[], object], body: dict[str, Any]) -> None:
        bot.on_click(body)
        ack()

    return app
