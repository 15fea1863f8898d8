// Shows the groups that match the filters, the reward's curve, and the group that is chosen.

import { chart } from "./chart.js";
import { $, counted, figure, h, marked, redraw } from "./dom.js";
import { groupView } from "./group.js";
import { ask, go, link, state } from "./state.js";

const FILTERS = ["search", "environment", "first", "last", "low", "high", "prompt_id", "order"];
const MAX_MARKS = 32;
export const UNFILTERED = Object.fromEntries([...FILTERS, "page"].map((name) => [name, ""]));

const idOf = (group) => [group.step, group.prompt_id, group.epoch, group.environment].join(":");

let unfinished = 0; // Counts the answers from a partial index, none of which may be used twice.

export async function showGroups(run) {
  const now = state();
  const query = Object.fromEntries(Object.keys(UNFILTERED).map((name) => [name, now[name]]));
  const found = await ask("groups", { ...query, run: run.name }, [run.stamp, unfinished]);
  if (found.progress < 1) unfinished++;
  const isMixed = found.environments.length > 1;
  showEnvironments(found.environments, now.environment);
  showPaging(found, Number(now.page ?? 1));
  const hadFocus = $("#groups").contains(document.activeElement);
  redraw($("#groups"), [found.groups, now.search, isMixed, found.progress < 1], () => {
    const scale = scaleOf(found.groups.flatMap((group) => group.rewards));
    if (found.groups.length) return found.groups.map((one) => row(one, scale, now.search, isMixed));
    return h("li.empty", {}, found.environments.length ? "No group matches." : "No rollouts yet.");
  });
  const chosen = now.group ?? (found.groups[0] && idOf(found.groups[0]));
  for (const item of $("#groups").querySelectorAll("a")) {
    item.href = link({ group: item.dataset.id });
    item.ariaCurrent = item.dataset.id === chosen;
    item.tabIndex = item.dataset.id === chosen ? 0 : -1;
  }
  if (hadFocus) $("#groups [aria-current=true]")?.focus({ preventScroll: true });
  await Promise.all([showGroup(run, chosen, now.search), showTrend(run, found.trend, now)]);
}

function showEnvironments(known, chosen = "") {
  const select = $("[name=environment]");
  const names = [...new Set(["", ...known, chosen])];
  redraw(select, names, () =>
    names.map((name) => h("option", { value: name }, name || "All environments")));
  select.value = chosen;
  select.hidden = known.length < 2 && names.length < 3;
}

function showPaging({ groups, skipped, total, has_more, progress, damaged_lines }, page) {
  const range = `${figure(skipped + 1)}–${figure(skipped + groups.length)}`;
  const all = total ?? (has_more ? null : skipped + groups.length);
  $("#count").textContent = [
    groups.length && (all ? `${range} of ${counted(all, "group")}` : `Groups ${range}`),
    progress < 1 && `${Math.floor(100 * progress)}% read so far`,
    damaged_lines && `${counted(damaged_lines, "damaged line")} skipped`,
  ].filter(Boolean).join(" · ");
  for (const [id, to, exists] of [["#previous", page - 1, page > 1], ["#next", page + 1, has_more]]) {
    if (exists) $(id).href = link({ page: to > 1 ? to : "", group: "" });
    else $(id).removeAttribute("href");
  }
}

/** Returns a function that places a reward from 0 to 1 among these, with 0 always in the range. */
function scaleOf(rewards) {
  const low = rewards.reduce((a, b) => Math.min(a, b ?? 0), 0);
  const high = rewards.reduce((a, b) => Math.max(a, b ?? 0), 0);
  return (reward) => (reward - low) / (high - low || 1);
}

function row(group, scale, search, isMixed) {
  const sorted = group.rewards.toSorted((a, b) => (b ?? -Infinity) - (a ?? -Infinity));
  const marks = sorted.filter((_, n) => n % Math.ceil(sorted.length / MAX_MARKS) === 0);
  const bar = (reward) => reward === null
    ? h("i.unscored", {})
    : h("i", { style: { height: `${12 + 88 * scale(reward)}%` } });
  return h("li", {}, h("a", { "data-id": idOf(group) },
    h("span.soft", {}, `step ${figure(group.step)} · prompt ${group.prompt_id}`,
      isMixed && h("span.tag", {}, group.environment)),
    h("span.rewards", { "aria-hidden": true }, marks.map(bar)),
    h("b", { title: "Mean reward" }, group.mean === null ? "–" : figure(group.mean)),
    h("span.line", {}, marked(group.prompt, search)),
    h("span.line.soft", {}, marked(group.excerpt, search))));
}

let lastShown;

async function showGroup(run, id, search) {
  const pane = $("#group");
  const [step, prompt_id, epoch, ...name] = id?.split(":") ?? [];
  const key = { run: run.name, step, prompt_id, epoch, environment: name.join(":") };
  const group = id && (await ask("group", key, run.stamp).catch((error) => error.message));
  redraw(pane, [group, search], () =>
    (group?.rollouts ? groupView(group, search) : h("p.empty", {}, group)));
  if (group?.rollouts) {
    const prompt = { environment: group.environment, prompt_id: group.prompt_id };
    $("#follow").href = link({ ...UNFILTERED, ...prompt, order: "oldest", group: id });
  }
  if (lastShown === `${id} ${search}`) return;
  lastShown = `${id} ${search}`;
  pane.scrollTop = 0;
  pane.querySelector("mark")?.scrollIntoView({ block: "nearest" });
  $("#groups [aria-current=true]")?.scrollIntoView({ block: "nearest" });
}

/** Returns the most telling curve that the run has. With a teacher, it may have no reward. */
async function runsCurve(run, environment) {
  const { charts } = await ask("curves", { runs: run.name, metrics: "reward/mean teacher/kl" }, run.stamp);
  const wanted = [`env/${environment}/reward/mean`, "reward/mean", "teacher/kl"];
  return wanted.map((name) => charts.find(([own]) => own === name)).find(Boolean) ?? [];
}

async function showTrend(run, own, now) {
  const [title, layout] = now.prompt_id
    ? [`Prompt ${now.prompt_id} through training`, own]
    : await runsCurve(run, now.environment);
  const pick = (step) => go(now.order === "oldest"
    ? { first: step, last: "", page: "", group: "" }
    : { first: "", last: step, page: "", group: "" });
  redraw($("#trend"), [title, layout, now.order], () =>
    layout && chart(title, layout, () => "ink0", pick));
}
