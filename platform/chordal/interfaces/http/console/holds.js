// The approvals inbox.

import { get, repeat } from "./api.js";
import { empty, h, heading } from "./dom.js";
import { HoldList } from "./hold.js";

const PAGE = 50;

export async function holdsPage({ holder, signal }) {
  let limit = PAGE;
  const list = new HoldList(holder);
  const none = empty("Nothing is waiting", "Calls that need approval, and agents' questions, appear here as they come.");
  const more = h("button.more", { onclick: () => ((limit += PAGE), refresh()) }, "Show more");

  async function refresh() {
    const holds = await get("holds", { limit: limit + 1 }, signal);
    list.show(holds.slice(0, limit));
    none.hidden = list.element.children.length > 0;
    more.hidden = holds.length <= limit;
  }

  await refresh();
  repeat(signal, 1.5, refresh);
  return [heading("Approvals", h("span.dim", {}, "Oldest first")), list.element, none, more];
}
