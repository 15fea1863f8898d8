// Shows a chart of each metric, with a line for each run.

import { chart } from "./chart.js";
import { $, counted, h, redraw } from "./dom.js";
import { UNFILTERED } from "./groups.js";
import { ask, go, link, state } from "./state.js";

const INKS = 8;

export async function showCurves(runs) {
  const names = runs.map((run) => run.name);
  const { metrics, hide = "" } = state();
  const hidden = hide.split("\n").filter((name) => names.includes(name));
  const shown = names.filter((name) => !hidden.includes(name));
  const inkOf = (name) => `ink${names.indexOf(name) % INKS}`;

  redraw($("#legend"), names, () => names.map((name) =>
    h("a", { role: "switch" }, h(`span.${inkOf(name)}`, {}, name))));
  for (const [n, name] of names.entries()) {
    const isShown = shown.includes(name);
    const toggled = isShown ? [...hidden, name] : hidden.filter((other) => other !== name);
    $("#legend").children[n].href = link({ hide: toggled.join("\n") });
    $("#legend").children[n].ariaChecked = isShown;
  }

  const stamps = runs.map((run) => run.stamp);
  const answer = shown.length
    ? await ask("curves", { runs: hidden.length ? shown.join("\n") : "", metrics }, stamps)
    : { charts: [] };
  const open = (last, run) => go({ ...UNFILTERED, view: "", group: "", last, run });
  redraw($("#charts"), answer, () => [
    answer.charts.map(([name, layout]) => chart(name, layout, inkOf, open)),
    !answer.charts.length && h("p.empty", {}, "No metric to show."),
    answer.left_out && h("p.empty", {}, `Filter to see ${counted(answer.left_out, "more metric")}.`),
  ]);
}
