// Turns, calls and subtasks as bars on one time axis.

import { fill, h, reconcile, taskLink } from "./dom.js";
import { duration } from "./words.js";

export function drawTimeline(element, steps) {
  if (!steps.start) return;
  const all = [steps, ...steps.descendants()];
  const last = Math.max(...all.map((each) => each.last ?? 0));
  const end = steps.outcome ? last : Math.max(last, Date.now() / 1000);
  const rows = [...flatten(steps, 0)];
  const place = axis(rows.flatMap(({ row }) => row.spans), steps.start, end);
  if (!rows.length) return fill(element, h("p.dim", {}, steps.outcome ? "It ended before its first turn." : "Waiting for the first turn."));
  // The bars move as time passes. They are drawn apart, so that text stays selected and open.
  const looks = rows.map(({ key, depth, row: { spans, streamed, ...row } }) => ({ key, depth, ...row }));
  reconcile(element, looks, ({ key }) => key, drawRow);
  rows.forEach(({ row: { spans } }, position) => {
    const [track, took] = element.children[position].querySelectorAll(".track, .took");
    fill(track, spans.map((span) => {
      const [from, to] = [place(span.start), place(span.end ?? end)];
      const title = `${span.kind}, ${duration((span.end ?? end) - span.start)}`;
      return h(`i.${span.kind}`, { title, style: { left: `${from}%`, width: `${to - from}%` } });
    }));
    fill(took, duration((spans.at(-1).end ?? end) - spans[0].start));
  });
}

function* flatten(steps, depth) {
  for (const row of steps.rows.values()) {
    yield { key: `${steps.id}@${row.step}`, depth: depth + row.call, row };
    if (steps.children.has(row.step)) yield* flatten(steps.children.get(row.step), depth + 2);
  }
}

/** From a time to a percentage. A wait for a person, which may take days, is drawn short. */
function axis(spans, start, end) {
  const times = [...new Set([start, end, ...spans.flatMap((span) => [span.start, span.end ?? end])])].sort((a, b) => a - b);
  const holds = spans.filter((span) => span.kind === "held");
  const gaps = times.slice(1).map((time, at) => ({
    length: time - times[at],
    held: holds.some((span) => span.start <= times[at] && time <= (span.end ?? end)),
  }));
  const longest = gaps.reduce((sum, gap) => sum + (gap.held ? 0 : gap.length), 0) / 2 || 1;
  const places = new Map([[times[0], 0]]);
  let total = 0;
  gaps.forEach((gap, at) => places.set(times[at + 1], (total += gap.held ? Math.min(gap.length, longest) : gap.length)));
  return (time) => (100 * places.get(time)) / (total || 1);
}

const drawRow = ({ depth, call, name, state, text, notes, child }) =>
  h(`details.step.${state}.${call ? "call" : "turn"}`, {},
    h("summary", { "data-item": true },
      h("span.label", { style: { paddingLeft: `${depth * 0.9}rem` } },
        h("span.dot", { role: "img", "aria-label": state, title: state }),
        h(call ? "strong.code" : "strong", {}, name),
        h("span.dim", {}, text.slice(0, 200))),
      h("span.track"), h("span.took.dim")),
    h("dl.fields", {},
      child && [h("dt", {}, "subtask"), h("dd", {}, taskLink(child, child))],
      [["state", state], ...notes].map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)])));
