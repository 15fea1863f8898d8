// Builds the page from elements and text nodes alone, so users' text is never parsed as HTML.

const SVG_TAGS = ["svg", "g", "polyline", "path"];

export const $ = (selector) => document.querySelector(selector);

/** Makes an element. `name` is a tag with classes, such as "p.soft". */
export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key === "style") Object.assign(element.style, value);
    else element.setAttribute(key, value);
  }
  return fill(element, children);
}

/** Replaces an element's children, leaving out those that are false, null or empty. */
export function fill(element, ...children) {
  const all = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child) all.append(child);
  element.replaceChildren(all);
  return element;
}

const drawnFrom = new WeakMap();

/** Fills an element only if `inputs` have changed, so a live run disturbs no selection or focus. */
export function redraw(element, inputs, draw) {
  const key = JSON.stringify(inputs);
  if (drawnFrom.get(element) === key) return;
  drawnFrom.set(element, key);
  fill(element, draw());
}

/** Splits a text so that each match of `search` is marked. */
export function marked(text, search) {
  if (!search) return text;
  const pattern = new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu");
  return text.split(pattern).map((part, n) => (n % 2 ? h("mark", {}, part) : part));
}

export function figure(value) {
  if (value && Math.abs(value) < 1e-3) return value.toExponential(1);
  const digits = { maximumSignificantDigits: 3, maximumFractionDigits: 0 };
  return value.toLocaleString("en", { ...digits, roundingPriority: "morePrecision" });
}

export const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
