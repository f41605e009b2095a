"""What is posted to Slack. Text from tasks, models and tools passes `escape`, to stay text."""

import html
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from slack_sdk import WebClient
from slack_sdk.errors import SlackApiError, SlackClientError

from chordal import concurrency
from chordal.client import Client
from chordal.core.errors import Unavailable
from chordal.core.hold import Decision, Hold
from chordal.core.notice import SLACK
from chordal.core.quotas import BudgetWarning
from chordal.core.secrets import Secrets
from chordal.interfaces.cli.output import as_text, brief, printable
from chordal.interfaces.slack.markdown import FENCE, code, to_mrkdwn

logger = logging.getLogger(__name__)

Block = dict[str, Any]
SECTION_CHARS = 3000
MAX_SECTIONS = 4
"""Of one message. Slack refuses blocks that come to much more than 12,000 characters."""
MAX_MESSAGES = 4
MAX_UPLOADS, MAX_UPLOAD_BYTES = 10, 50 * 2**20
"""Of a task's files. Slack's library takes each whole, in memory."""
MAX_MARKDOWN_CHARS = 200_000
"""Far more than is shown."""


def escape(text: str) -> str:
    return html.escape(printable(text), quote=False)


def unescape(text: str) -> str:
    """A message as it was typed. Slack wraps what looks like an address in a link."""

    def typed(link: re.Match[str]) -> str:
        target, label = link[1], link[2]
        if not label:
            return target
        return label if target.endswith(label) else f"{label} ({target})"

    text = re.sub(r"<((?:https?|mailto|tel):[^|<>]*)(?:\|([^<>]*))?>", typed, text)
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")


def section(markup: str) -> Block:
    """Without `verbatim`, Slack would turn a bare @channel into a mention."""
    return {"type": "section", "text": {"type": "mrkdwn", "text": markup, "verbatim": True}}


def _pieces(markup: str, size: int) -> Iterator[str]:
    """Cut after a line where one is near, and never inside an entity."""
    start = 0
    while len(markup) - start > size:
        end = markup.rfind("\n", start + size // 2, start + size) + 1 or start + size
        if (entity := markup.rfind("&", end - 4, end)) >= 0 and ";" not in markup[entity:end]:
            end = entity
        yield markup[start:end]
        start = end
    yield markup[start:]


def prose(text: str, rest: str = "", most: int = MAX_SECTIONS) -> list[Block]:
    """`rest` says where to read what doesn't fit. A code block that is cut goes on in the next."""
    blocks, fenced = [], False
    for piece in _pieces(escape(text[: most * SECTION_CHARS + 1]), SECTION_CHARS - 8):
        opening = f"{FENCE}\n" if fenced else ""
        if piece.count(FENCE) % 2:
            fenced = not fenced
        if piece.strip():
            blocks.append(section(opening + piece + (f"\n{FENCE}" if fenced else "")))
    if len(blocks) > most or len(text) > most * SECTION_CHARS:
        blocks[most - 1 :] = [section(f"_Cut short._ {escape(rest)}")]
    return blocks or [section("_No text._")]


def _of_model(text: str) -> str:
    return to_mrkdwn(text[:MAX_MARKDOWN_CHARS]) + text[MAX_MARKDOWN_CHARS:]


def of_hold(hold: Hold, decision: Decision | None = None) -> list[Block]:
    what = hold.capability or ("A plan" if hold.radius else "A task")
    title = {
        "approval": f"{what} needs approval",
        "question": "A question",
        "interrupted": f"{what} was interrupted, and its outcome is unknown",
    }[hold.kind]
    whose = f", tenant {escape(brief(hold.tenant, 200))}" if hold.tenant else ""
    blocks = [section(f"*{escape(title)}* (hold `{hold.id}`{whose})")]
    if hold.kind == "question":
        blocks += prose(_of_model(hold.reason), "See `chordal holds`.", 3)
        details = [f"- {choice}" for choice in hold.choices]
    else:
        blocks += prose(hold.reason, "See `chordal holds`.", 1)
        details = ([] if hold.radius else [as_text(hold.arguments)]) + [hold.preview or ""]
    if shown := "\n".join(details).strip():
        blocks += prose(code(shown), "Read all of it with `chordal holds --json` first.", 3)
    if decision:
        return [*blocks, section(escape(brief(decided(decision), 500)))]
    buttons = [_button("Deny", "denied", "danger", hold)]
    if hold.kind == "question":
        blocks.append(section("Reply in this thread to answer."))
    else:
        label = "Run again" if hold.kind == "interrupted" else "Approve"
        buttons.insert(0, _button(label, "approved", "primary", hold))
    return [*blocks, {"type": "actions", "elements": buttons}]


def decided(decision: Decision) -> str:
    return f"Hold {decision.hold_id} was {decision}."


def _button(label: str, verdict: str, style: str, hold: Hold) -> Block:
    text = {"type": "plain_text", "text": label}
    return {"type": "button", "text": text, "action_id": verdict, "value": hold.id, "style": style}


def of_ending(task: dict[str, Any], titled: bool) -> list[Block]:
    """`titled` is for a channel, where nothing else says which task this is."""
    output = task["output"]
    if isinstance(output, str):
        output = _of_model(output)
    elif isinstance(output, dict) and [*output] == ["1"]:  # A plan of one call.
        output = output["1"]
    if task["state"] == "succeeded":
        text = output if isinstance(output, str) else code(as_text(output))
    else:
        text = f"The task failed: {task['error']}" if task["state"] == "failed" else task["error"]
    if titled:
        text = f"{_line(task)}\n{text}"
    return prose(text or "", f"See `chordal show {task['id']}`.", MAX_SECTIONS * MAX_MESSAGES)


def of_digest(digest: dict[str, Any]) -> list[Block]:
    counts = ", ".join(f"{number:,} {topic}" for topic, number in sorted(digest["counts"].items()))
    items = sorted(digest["items"], key=lambda item: item["type"] == "task.succeeded")
    lines = [f"• {_line(item['data'])}" for item in items]
    return prose("\n".join([f"*Digest: {counts}*", *lines]), "See `chordal tasks`.")


def _line(data: dict[str, Any]) -> str:
    if "unit" in data:
        return str(BudgetWarning.load(data))
    if "state" in data:
        return f"Task `{data['id'][:8]}` {data['state']}: {brief(data['prompt'], 80)}"
    return f"Hold `{data['id']}`: {brief(data['capability'] or data['reason'], 80)}"


DAY = 86400
THREAD_SECONDS = 90 * DAY
# A preview would have Slack fetch an address that a model chose.
_INERT: dict[str, Any] = {"parse": "none", "unfurl_links": False, "unfurl_media": False}


class Thread(NamedTuple):
    channel: str
    ts: str = ""
    """Of its first message. Without one, this is the channel itself."""

    @classmethod
    def at(cls, address: str) -> Self:
        return cls(*address.split("/"))

    @property
    def address(self) -> str:
        return f"{self.channel}/{self.ts}"


class _ChannelGone(Unavailable):
    """Trying again won't help."""


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except SlackApiError as error:
        code = error.response.get("error")
        kind = _ChannelGone if code in ("channel_not_found", "is_archived") else Unavailable
        refusal = kind(f"Slack refused: {code}.")
        headers = {name.lower(): value for name, value in error.response.headers.items()}
        refusal.retry_after = int(headers.get("retry-after", 0))
        raise refusal from None
    except (OSError, SlackClientError) as error:
        raise Unavailable(f"Can't reach Slack: {error}.") from None


class Poster:
    def __init__(self, client: Client, web: WebClient, secrets: Secrets) -> None:
        self._client, self._web, self._secrets = client, web, secrets
        self.mailbox = client.aio.mailbox(SLACK)

    def say(self, thread: Thread, text: str) -> None:
        self._post(thread, prose(self._secrets.redact(text)))

    def say_privately(self, thread: Thread, user: str, text: str) -> None:
        with translating_errors():
            self._web.chat_postEphemeral(
                channel=thread.channel,
                thread_ts=thread.ts or None,
                user=user,
                text=escape(text[:500]),
                parse="none",
            )

    def show_decision(self, channel: str, ts: str, hold_id: str) -> None:
        """Put the decision in the place of a hold's buttons."""
        hold, decision = self._client.hold(hold_id)
        blocks = of_hold(Hold.load(self._secrets.redact(hold.plain())), decision)
        with translating_errors():
            text = _preview(blocks)
            self._web.chat_update(channel=channel, ts=ts, text=text, blocks=blocks, parse="none")

    def notify(self, told: dict[str, Any], address: str) -> None:
        thread = Thread.at(address)
        try:
            self._notify(told, thread)
        except _ChannelGone as error:
            text = "%s Giving up on notification %s. Check the channel %s, and invite the bot."
            logger.error(text, error, told["id"], thread.channel)

    def _notify(self, told: dict[str, Any], thread: Thread) -> None:
        data = self._secrets.redact(told["data"])
        if told["type"] == "hold.opened":
            return self._ask(thread, Hold.load(data))
        if told["type"] == "budget.warning":
            blocks = prose(_line(data), "See `chordal tenants list`.")
        else:
            digest = told["type"] == "digest"
            blocks = of_digest(data) if digest else of_ending(data, not thread.ts)
        posted = concurrency.run(self.mailbox.recall(told["id"]))
        for start in range(0, len(blocks), MAX_SECTIONS):
            if str(start) not in posted:  # An earlier attempt may have got some of the way.
                self._post(thread, blocks[start : start + MAX_SECTIONS])
                concurrency.run(self.mailbox.remember(told["id"], str(start), "", DAY))
        if data.get("files") and data["state"] == "succeeded":
            self._share(told["id"], data["files"], thread, posted)
        return None

    def _share(
        self, notice: str, files: list[dict[str, Any]], thread: Thread, posted: dict[str, str]
    ) -> None:
        """Upload a task's files to its thread. A channel of notifications only hears of them."""
        rest = []
        for position, file in enumerate(files):
            if file["id"] in posted:
                continue
            fits = position < MAX_UPLOADS and 0 < file["size"] <= MAX_UPLOAD_BYTES
            if thread.ts and fits and self._upload(file, thread):
                concurrency.run(self.mailbox.remember(notice, file["id"], "", DAY))
            else:
                rest.append(f"{file['name']}: `chordal download {file['id']}`")
        if rest:
            self._post(thread, prose("\n".join(rest), "See `chordal show`."))

    def _upload(self, file: dict[str, Any], thread: Thread) -> bool:
        """False if Slack won't take it, as when the app lacks the scope files:write."""
        with translating_errors():
            try:
                self._web.files_upload_v2(
                    channel=thread.channel,
                    thread_ts=thread.ts,
                    filename=file["name"],
                    file=self._client.file(file["id"]).data,
                )
            except SlackApiError as error:
                if error.response.status_code != 200:
                    raise
                logger.warning("Slack refused %s: %s.", file["name"], error.response.get("error"))
                return False
        return True

    def _ask(self, thread: Thread, hold: Hold) -> None:
        if not self._client.hold(hold.id)[1]:
            posted = self._post(thread, of_hold(hold))
            replies = Thread(posted.channel, thread.ts or posted.ts)
            concurrency.run(
                self.mailbox.remember(
                    f"holds:{replies.address}", hold.id, posted.ts, THREAD_SECONDS
                )
            )

    def holds_in(self, thread: Thread) -> dict[str, str]:
        """The time of each hold's message, by the hold's id."""
        return concurrency.run(self.mailbox.recall(f"holds:{thread.address}"))

    def _post(self, thread: Thread, blocks: list[Block]) -> Thread:
        with translating_errors():
            posted = self._web.chat_postMessage(
                channel=thread.channel,
                thread_ts=thread.ts or None,
                text=_preview(blocks),
                blocks=blocks,
                **_INERT,
            )
        return Thread(posted["channel"], posted["ts"])


def _preview(blocks: list[Block]) -> str:
    """What a phone's notification and a screen reader get."""
    return str(blocks[0]["text"]["text"])
