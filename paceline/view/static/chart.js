// Draws a line chart that the server has laid out, and reads its values out under the pointer.

import { figure, fill, h } from "./dom.js";

const MAX_DOTS = 30;

const least = (items, size) => items.reduce((a, b) => (size(b) < size(a) ? b : a));

/** `inkOf` gives the class that colours a line. `pick` gets the step and the line at a click. */
export function chart(title, { x, y, lines }, inkOf, pick) {
  const readout = h("p.legend", {});
  const cursor = h("div.cursor", {});
  const canvas = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" };
  const margin = `${10 + 7 * Math.max(3, ...y.map(([, text]) => text.length))}px`;
  const plot = h("div.plot", { style: { marginLeft: margin } },
    y.map(([at, text]) => h("div.y", { style: { bottom: `${at}%` } }, h("span", {}, text))),
    h("svg", { ...canvas, "aria-label": `${title}, by step` },
      lines.map(([label, points]) => line(points, inkOf(label)))),
    h("div.x", {}, x.map(([at, text]) => h("span", { style: { left: `${at}%` } }, text))),
    cursor);

  function read(across, down = 0) {
    const offBy = ([at]) => Math.abs(at - across);
    const found = lines.map(([, points]) => least(points, offBy));
    const [left, , step] = least(found, offBy);
    cursor.style.left = `${left}%`;
    fill(readout, `step ${figure(step)}`, lines.map(([label], n) => {
      const [, , own, value] = found[n];
      const kind = `span.${inkOf(label)}${own === step ? "" : ".elsewhere"}`;
      return h(kind, { title: `${label}, step ${figure(own)}` }, figure(value));
    }));
    const nearest = least(found, (point) => Math.hypot(offBy(point), point[1] - down));
    return [nearest[2], lines[found.indexOf(nearest)][0]];
  }

  function pointed(event) {
    const box = plot.getBoundingClientRect();
    return read((100 * (event.x - box.x)) / box.width, (100 * (event.y - box.y)) / box.height);
  }

  plot.onpointermove = pointed;
  plot.onpointerleave = () => read(100);
  plot.onclick = (event) => pick(...pointed(event));
  read(100);
  return h("figure", {}, h("figcaption", {}, h("h2", {}, title), readout), plot);
}

function line(points, ink) {
  return h(`g.${ink}`, {},
    h("polyline", { points: points.map(([x, y]) => `${x},${y}`).join(" ") }),
    points.length <= MAX_DOTS && h("path", { d: points.map(([x, y]) => `M${x} ${y}h0`).join("") }));
}
