// The list of tasks.

import { debounced, get, latest, repeat } from "./api.js";
import { badge, choice, empty, h, heading, reconcile, searchBox } from "./dom.js";
import { ago, compact, dollars, duration, moment } from "./words.js";

const PAGE = 50;
const STATES = ["queued", "running", "held", "succeeded", "failed", "cancelled"];
const COLUMNS = ["State", "Task", "Agent", "Tokens", "Cost", "Took", "Submitted"];

export async function tasksPage({ signal, query, remember }) {
  const rows = h("div");
  const none = empty("No tasks", "None has been submitted, or none fits these filters.");
  const table = h("div.card.table.tasks", {}, h("div.row.head", {}, COLUMNS.map((name) => h("span", {}, name))), rows);
  const pager = h("div.pager");

  const refresh = latest(signal, async (signal) => {
    const { text, state, agent, tenant, conversation, before } = query;
    const found = await get("tasks", { text, state, agent, tenant, conversation, before, limit: PAGE + 1 }, signal);
    const tasks = found.slice(0, PAGE).map((task) => ({ ...task, age: ago(task.created) }));
    reconcile(rows, tasks, (task) => task.id, row);
    table.hidden = !(none.hidden = tasks.length > 0);
    const turns = [before && ["Newest", ""], found.length > PAGE && ["Older", tasks.at(-1).created]].filter(Boolean);
    reconcile(pager, turns, ([name]) => name, ([name, before]) =>
      h("button", { onclick: () => (filter({ before }), scrollTo(0, 0)) }, name));
  });

  const soon = debounced(refresh);
  const filter = (changes, pause) => (remember({ before: "", ...changes }), soon(pause));
  const [agents] = await Promise.all([get("agents", {}, signal), refresh()]);
  setTimeout(() => repeat(signal, 3, refresh), 3000);
  const names = [...new Set(["default", ...agents.map((agent) => agent.name), query.agent].filter(Boolean))];
  const picker = (name, label, values) =>
    choice(label, [["", label], ...values.map((each) => [each, each])], query[name], (event) => filter({ [name]: event.target.value }));
  const narrowed = ["tenant", "conversation"].filter((name) => query[name]).map((name) =>
    h("button", { title: "Remove this filter", onclick: (event) => (event.target.remove(), filter({ [name]: "" })) }, `${name}: ${query[name]} ×`));
  return [
    heading("Tasks"),
    h("div.filters", {},
      searchBox("Search prompts", query.text, (event) => filter({ text: event.target.value }, 120)),
      narrowed, picker("state", "Any state", STATES), picker("agent", "Any agent", names)),
    table, none, pager,
  ];
}

const row = (task) =>
  h("a.row", { href: `#/tasks/${encodeURIComponent(task.id)}`, "data-item": true },
    h("span", {}, badge(task.state)),
    h("span.prompt", {}, task.prompt),
    h("span.dim", {}, task.agent),
    h("span.dim", {}, compact(task.usage.total_tokens)),
    h("span.dim", {}, dollars(task.usage.cost)),
    h("span.dim", {}, task.finished ? duration(task.finished - task.created) : "–"),
    h("span.dim", { title: moment(task.created) }, task.age));
