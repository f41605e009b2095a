// Plots of throughput, success and cost, and the same by agent and by capability.

import { get, latest, report } from "./api.js";
import { choice, empty, fill, h, heading } from "./dom.js";
import { plot } from "./plot.js";
import { compact, dollars, duration, percent } from "./words.js";

const RANGES = [["1", "Last 24 hours"], ["7", "Last 7 days"], ["30", "Last 30 days"], ["90", "Last 90 days"]];
const SHOWN = 20;

export async function statsPage({ signal, query, remember }) {
  const body = h("div");
  const chosen = () => (RANGES.some(([days]) => days === query.days) ? query.days : "1");

  const refresh = latest(signal, async (signal) => {
    const days = Number(chosen());
    const period = days === 1 ? "hour" : "day";
    const ask = (by) => get("stats", { by, days }, signal);
    const asked = ask(period);
    const tables = h("div.tables");
    Promise.all([ask("agent"), ask("capability")])
      .then(([agents, capabilities]) => fill(tables, table("Agent", "Tasks", agents), table("Capability", "Calls", capabilities)))
      .catch(report);
    const periods = await asked;
    if (!periods.length) return fill(body, empty("No finished tasks in this time", "A task is counted once it has ended."));
    fill(body, plots(slots(periods, period, days), period), tables);
  });

  await refresh();
  const onchange = (event) => (remember({ days: event.target.value }), refresh().catch(report));
  return [heading("Statistics", h("span.aside", {}, choice("Time range", RANGES, chosen(), onchange))), body];
}

/** Every period of the range, also those with no task. Periods are in UTC. */
function slots(rows, period, days) {
  const length = period === "hour" ? 3600e3 : 86400e3;
  const start = (name) => Date.parse(`${name.slice(0, 10)}T${name.slice(11, 13) || "00"}:00Z`);
  const found = new Map(rows.map((row) => [start(row.name), row]));
  const last = Math.max(Math.floor(Date.now() / length) * length, ...found.keys());
  const style = period === "hour" ? { hour: "numeric", minute: "2-digit" } : { month: "short", day: "numeric", timeZone: "UTC" };
  const { format } = new Intl.DateTimeFormat(undefined, style);
  const count = (days * 86400e3) / length + 1;
  return Array.from({ length: count }, (_, at) => last - (count - 1 - at) * length)
    .map((time) => ({ count: 0, ...found.get(time), label: format(time) }));
}

function plots(slots, period) {
  const sum = (value) => slots.reduce((total, slot) => total + (value(slot) ?? 0), 0);
  const judged = sum((slot) => slot.judged);
  const priced = slots.some((slot) => slot.cost != null);
  const series = (field) => slots.map((slot) => [slot.label, slot[field]]);
  return h("div.plots", {},
    plot("Throughput", sum((slot) => slot.count).toLocaleString("en"), `tasks, by ${period}`, series("count"), compact, { tone: 0, whole: true }),
    plot("Success", percent(judged ? sum((slot) => slot.judged && slot.judged * slot.success_rate) / judged : null), "of tasks not cancelled", series("success_rate"), percent, { tone: 1, top: 1, line: true }),
    plot("Cost", dollars(priced ? sum((slot) => slot.cost) : null), `for ${compact(sum((slot) => slot.tokens))} tokens`, series("cost"), dollars, { tone: 2 }));
}

const table = (name, unit, rows) =>
  rows.length > 0 && h("div.card.table.figures", { role: "table", "aria-label": `By ${name.toLowerCase()}` },
    h("div.row.head", { role: "row" }, [name, unit, "Success", "Mean", "Cost"].map((title) => h("span", { role: "columnheader" }, title))),
    rows.toSorted((a, b) => b.count - a.count).slice(0, SHOWN).map((row) =>
      h("div.row", { role: "row" },
        [row.name, row.count.toLocaleString("en"), percent(row.success_rate), duration(row.seconds), dollars(row.cost)]
          .map((value) => h("span", { role: "cell" }, value)))));
