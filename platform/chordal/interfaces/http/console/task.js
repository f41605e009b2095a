// One task: what was asked, its timeline as it happens, and how it ended.

import { events, get, latest, post, repeat, report, taskPath } from "./api.js";
import { badge, facts, fill, h, reconcile, taskLink } from "./dom.js";
import { HoldList } from "./hold.js";
import { Steps } from "./steps.js";
import { drawTimeline } from "./timeline.js";
import { asText, dollars, duration, moment } from "./words.js";

export async function taskPage({ holder, signal, id }) {
  const [top, ending, timeline] = [h("div"), h("div"), h("div.card.timeline")];
  const holds = new HoldList(holder);
  const steps = new Steps(id);
  let frame;

  const refresh = latest(signal, async (signal) => {
    const task = await get(taskPath(id), {}, signal);
    holds.show(task.holds);
    reconcile(top, [task], () => id, summary);
    reconcile(ending, task.finished ? [task] : [], () => id, outcome);
  });

  function draw() {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      drawTimeline(timeline, steps);
    });
  }

  // A browser allows six connections to a server, so only the task itself has a stream, and
  // only while its tab is seen. Subtasks are asked in turn.
  async function follow() {
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => hidden.abort(), { once: true, signal });
    for await (const batch of events(id, steps.seen, true, AbortSignal.any([signal, hidden.signal]))) {
      batch.forEach((event) => steps.add(event));
      if (batch.some(({ type }) => ["replied", "held", "decided", "finished"].includes(type))) refresh().catch(report);
      draw();
    }
    if (steps.outcome) await catchUp();
    return !steps.outcome;
  }

  const catchUp = latest(signal, async (signal) => {
    for (const child of steps.descendants()) {
      if (child.outcome) continue;
      try {
        for await (const batch of events(child.id, child.seen, false, signal)) {
          signal.throwIfAborted();
          batch.forEach((event) => child.add(event));
        }
      } catch (error) {
        if (error.status !== 404) throw error;
      }
    }
    draw();
  });

  await refresh();
  repeat(signal, 1, follow);
  repeat(signal, 1, async () => {
    if (steps.outcome) return false;
    await Promise.all([catchUp(), refresh()]);
  });
  return [top, ending, h("h2.section", {}, "Timeline"), timeline, holds.element];
}

function summary(task) {
  const filtered = (name) => task[name] && h("a", { href: `#/tasks?${new URLSearchParams({ [name]: task[name] })}` }, task[name]);
  const cancel = () => confirm("Cancel this task?") && post(`${taskPath(task.id)}/cancel`).catch((error) => alert(error.message));
  const start = task.prompt.split("\n")[0].slice(0, 140);
  const title = start.trim() === task.prompt.trim() ? task.prompt : `${start}…`;
  return h("div", {},
    h("p.dim.crumbs", {}, h("a", { href: "#/tasks" }, "Tasks"), task.parent && [" / ", taskLink(task.parent, "Parent task")], " / ", h("span.code", {}, task.id)),
    h("div.heading", {},
      h("h1", {}, title), badge(task.state),
      !task.finished && h("button.danger.aside", { onclick: cancel }, "Cancel task")),
    title !== task.prompt && h("details.whole", {}, h("summary", {}, "The whole prompt"), h("pre.card", {}, task.prompt)),
    facts([
      ["Agent", filtered("agent")], ["Tenant", filtered("tenant")], ["Conversation", filtered("conversation")],
      ["Submitted", moment(task.created)], ["Took", task.finished && duration(task.finished - task.created)],
      ["Turns", task.turns], ["Tokens", task.usage.total_tokens.toLocaleString("en")], ["Cost", dollars(task.usage.cost)],
    ]));
}

const outcome = ({ error, output }) =>
  h("section", {},
    h("h2.section", {}, error ? "Error" : "Output"),
    h(`pre.card.output.${error ? "problem" : typeof output === "string" ? "prose" : ""}`, {}, error ?? asText(output)));
