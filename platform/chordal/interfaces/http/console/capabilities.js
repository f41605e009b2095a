// The catalog, and what a search of it would offer to a model.

import { debounced, get, latest } from "./api.js";
import { badge, empty, fields, fill, h, heading, searchBox } from "./dom.js";
import { plural } from "./words.js";

const SHOWN = 100;
const SIGNALS = { dense: "meaning", bm25: "words", definition: "description" };

export async function capabilitiesPage({ signal, query, remember }) {
  const results = h("div");

  const refresh = latest(signal, async (signal) => {
    const search = query.q?.trim();
    results.ariaBusy = true;
    const found = await get("capabilities", { query: search, limit: search ? 10 : SHOWN + 1 }, signal);
    const signals = [...new Set(found.flatMap(({ why }) => Object.keys(why ?? {})))];
    const best = Math.max(...found.map(({ score }) => score));
    const caption = search ? "Best first, with what each signal adds to the score"
      : found.length > SHOWN ? `The first ${SHOWN} by name. Search to find the others.` : `${found.length} in the catalog`;
    fill(results, found.length
      ? [h("p.dim.caption", {}, caption), h("div.card.list", {}, found.slice(0, SHOWN).map((each) => entry(each, signals, best)))]
      : empty("No capabilities", search ? "Nothing in the catalog matches." : "They appear once a capability worker has started."));
    results.ariaBusy = false;
  });

  const soon = debounced(refresh);
  const oninput = (event) => (remember({ q: event.target.value }), soon(150));
  await refresh();
  // So that the server builds its index while the user types. A real search reports any failure.
  if (!query.q) get("capabilities", { query: "anything", limit: 1 }, signal).catch(() => {});
  return [heading("Capabilities"), h("div.filters", {}, searchBox("Describe a task to see what it would be offered", query.q, oninput)), results];
}

function entry({ name, description, effect, parameters, pool, timeout, idempotent, score, why }, signals, best) {
  const parts = Object.entries(why ?? {}).map(([signal, value]) => ({ signal, value, tone: `tone-${signals.indexOf(signal) % 4}` }));
  return h("details.capability", {},
    h("summary", { "data-item": true },
      h("div", {}, h("div.top", {}, h("strong.code", {}, name), badge(effect)), h("p.dim", {}, description.split("\n\n")[0])),
      why && h("div.why", {},
        h("strong", {}, score.toFixed(2)),
        h("div.meter", {}, parts.map(({ value, tone }) => h(`i.${tone}`, { style: { width: `${(100 * Math.max(0, value)) / best}%` } }))),
        h("div.legend", {}, parts.map(({ signal, value, tone }) =>
          h("span", {}, h(`i.${tone}`), `${SIGNALS[signal] ?? signal} ${value.toFixed(2)}`))))),
    fields({ description, parameters, pool, idempotent, timeout: plural(timeout, "second") }));
}
