// The frame around every page.

import { Query, url } from "./api.js";
import { draw, h, mount } from "./dom.js";
import { Visits } from "./history.js";
import { keyList, listenToKeys, showKeys } from "./keys.js";
import { capabilitiesPage } from "./pages/capabilities.js";
import { conversationPage } from "./pages/conversation.js";
import { holdsPage } from "./pages/holds.js";
import { operationsPage } from "./pages/operations.js";
import { signInPage } from "./pages/sign-in.js";
import { statsPage } from "./pages/stats.js";
import { submitPage } from "./pages/submit.js";
import { taskPage } from "./pages/task.js";
import { tasksPage } from "./pages/tasks.js";
import { session, signIn, signOut } from "./session.js";
import { button, href, loaded } from "./widgets.js";
import { moment, plural } from "./words.js";

const PAGES = new Map(Object.entries({
  holds: { label: "Approvals", open: holdsPage },
  tasks: { label: "Tasks", open: (context) => (context.id ? taskPage : tasksPage)(context) },
  capabilities: { label: "Capabilities", open: capabilitiesPage },
  stats: { label: "Statistics", open: statsPage },
  operations: { label: "Operations", open: operationsPage, forOperators: true },
  new: { under: "tasks", open: submitPage },
  conversations: { under: "tasks", open: conversationPage },
}));
const known = (name) => (PAGES.has(name) ? name : "holds");

/** All that is held for one session. None of it is seen under another. */
let state;

function view() {
  if (state?.session !== session) {
    const [holds, status] = [new Query({ every: 3 }), new Query({ every: 3 })];
    state = { session, me: new Query(), holds, status, drafts: new Map(), signIn: signInPage() };
  }
  if (!session.token) return [header(), h("main", {}, state.signIn())];
  const { me, status, drafts } = state;
  const holder = me.read("me").data;
  if (!holder) return [header(), h("main", {}, loaded(me))];
  state.visits ??= new Visits((name, address) => PAGES.get(known(name)).open({ ...address, holder, status, drafts }));
  const { key, name, view: page } = state.visits.current;
  const current = PAGES.get(known(name)).under ?? known(name);
  return [header(holder, current), h("main", { key, tabindex: -1 }, page()), !holder.tenant && outages(), keyList()];
}

function header(holder, current) {
  const waiting = holder && state.holds.read(url("holds", { limit: 100 })).data?.length;
  const count = waiting > 99 ? "99+" : waiting || null;
  const title = `${count ? `(${count}) ` : ""}${current ? `${PAGES.get(current).label} · ` : ""}Chordal`;
  if (document.title !== title) document.title = title;
  const link = ([name, { label, forOperators }]) =>
    label && !(forOperators && holder.tenant) &&
    h("a", { href: href(name), "aria-current": name === current && "page" }, label, name === "holds" && count && h("span.count", {}, count));
  return h("header", {},
    h("a.brand", { href: href("holds") }, h("img", { src: "console/icon.svg", alt: "", width: 24, height: 24 }), "Chordal"),
    holder && h("nav", { "aria-label": "Pages" }, [...PAGES].map(link)),
    session.token && h("div.account", {},
      holder && h("span", { id: "holder" }, holder.name, holder.tenant && ` · ${holder.tenant}`),
      holder && button("quiet.keys", "Keys", showKeys),
      button("quiet", "Sign out", () => signOut())));
}

/** The status covers every tenant. A tenant's token sees the reason in its tasks' timelines. */
const outages = () =>
  h("div", { id: "outages", role: "status" }, state.status.read("status").data?.outages.map(({ model, since, waiting, reason }) =>
    h("p", { key: model }, h("strong", {}, `Down since ${moment(since)}, with ${plural(waiting, "turn")} waiting. `), reason)));

function takeTokenFromLink() {
  if (!location.hash.startsWith("#token=")) return;
  signIn(location.hash.slice("#token=".length));
  history.replaceState(null, "", href("holds"));
}

history.scrollRestoration = "manual";
// `hashchange` comes later, and what was typed meanwhile would go to the page that was left.
addEventListener("popstate", () => {
  takeTokenFromLink();
  if (state.session === session && state.visits) state.visits.follow();
  else draw();
});
addEventListener("sessionchange", draw); // At once, so that no click lands on the old account's page.
listenToKeys();
takeTokenFromLink();
mount(view);
