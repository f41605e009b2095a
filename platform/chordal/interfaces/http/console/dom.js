// Building the page. Strings only ever become text nodes, and the page's policy refuses markup.

import { asText } from "./words.js";

const SVG = new Set(["svg", "g", "rect", "line", "polyline", "circle", "title"]);
// Control characters but tab and newline, and those that reorder or hide text.
const UNSAFE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\u200b\u{e0000}-\u{e007f}]/gu;

/** `h("a.row", {href}, "text", child)`. Children that are null or false are left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  const nodes = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) nodes.append(child instanceof Node ? child : printable(child));
  }
  element.replaceChildren(nodes);
  return element;
}

/** With each such character spelt out, so that an approver sees that it is there. */
export const printable = (text) =>
  String(text)
    .replaceAll("\r\n", "\n")
    .replace(UNSAFE, (found) => found.split("").map(escaped).join(""));

const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** Makes `parent` show `items`. An item that is as before keeps its element, and so the focus. */
export function reconcile(parent, items, key, draw) {
  const old = new Map([...parent.children].map((child) => [child.key, child]));
  const wanted = items.map((item) => {
    const [before, look] = [old.get(key(item)), JSON.stringify(item)];
    if (before?.look === look) return before;
    const element = Object.assign(draw(item), { key: key(item), look });
    if (before) {
      const focused = before.contains(document.activeElement);
      if (before.open) element.open = true;
      before.replaceWith(element);
      if (focused) (element.querySelector("[data-item]") ?? element).focus({ preventScroll: true });
    }
    return element;
  });
  const kept = new Set(wanted);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const element of wanted) {
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  }
}

export const badge = (word, tone = word) => h(`span.badge.${tone}`, {}, word);
export const empty = (title, text) => h("div.empty", {}, h("strong", {}, title), h("p", {}, text));
export const heading = (title, ...rest) => h("div.heading", {}, h("h1", {}, title), rest);
export const taskLink = (id, text) => h("a", { href: `#/tasks/${encodeURIComponent(id)}` }, text);

export const facts = (pairs) =>
  h("dl.facts", {}, pairs.filter(([, value]) => value != null).map(([name, value]) =>
    h("div", {}, h("dt", {}, name), h("dd", {}, value))));

export const fields = (values) =>
  Object.keys(values).length > 0 &&
  h("dl.fields", {}, Object.entries(values).map(([name, value]) => [h("dt", {}, name), h("dd", {}, asText(value))]));

export const choice = (label, options, chosen, onchange) =>
  h("select", { "aria-label": label, onchange }, options.map(([value, text]) =>
    h("option", { value, selected: value === chosen }, text)));

export const searchBox = (label, value, oninput) =>
  h("input", { type: "search", "aria-label": label, placeholder: label, value, oninput, maxlength: 1000 });
