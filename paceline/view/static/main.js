// Draws the page from the URL, whenever that changes and as the runs go on.

import { showCurves } from "./curves.js";
import { $, figure, h, redraw } from "./dom.js";
import { showGroups, UNFILTERED } from "./groups.js";
import { ask, go, link, state } from "./state.js";

const POLL_MS = 1000;
const TYPING_MS = 250;

let polls = 0;

async function draw() {
  const runs = await ask("runs", {}, polls);
  const now = state();
  const run = runs.find((one) => one.name === now.run) ?? runs[0];
  const view = now.view === "curves" ? "curves" : "rollouts";
  const names = runs.map((one) => one.name);
  redraw($("[name=run]"), names, () => names.map((name) => h("option", { value: name }, name)));
  $("[name=run]").value = run.name;
  for (const name of ["rollouts", "curves"]) {
    $(`#${name}`).hidden = name !== view;
    $(`#to-${name}`).href = link({ view: name === "curves" ? name : "" });
    $(`#to-${name}`).ariaCurrent = name === view;
  }
  $("#clear").href = link(UNFILTERED);
  document.title = `${run.name} · Paceline`;
  const step = `step ${figure(run.step)}${run.steps ? ` of ${figure(run.steps)}` : ""}`;
  redraw($("#status"), [run.model, step], () => [run.model && `${run.model} · `, step]);
  await (view === "curves" ? showCurves(runs) : showGroups(run));
}

let isDrawing = false;
let isStale = false;
let nextPoll;

/** Draws once at a time, so a slow search is never queued behind others or overtaken by them. */
async function update() {
  isStale = true;
  if (isDrawing) return;
  clearTimeout(nextPoll);
  const began = performance.now();
  for (isDrawing = true; isStale; ) {
    isStale = false;
    const problem = await draw().then(() => "", (error) => error.message);
    redraw($("#error"), problem, () => problem);
    $("#error").hidden = !problem;
  }
  isDrawing = document.body.ariaBusy = false;
  // Repeating a slow search at once would leave the server no time to index.
  nextPoll = setTimeout(poll, POLL_MS + performance.now() - began);
}

function poll() {
  polls++;
  if (!document.hidden) update();
}

let typing = null;

function navigated() {
  for (const field of document.querySelectorAll("input, [name=order]")) {
    const value = state()[field.name] ?? "";
    if (typing?.field !== field && field.value !== value) field.value = value;
  }
  document.body.ariaBusy = true;
  update();
}

function commit() {
  if (!typing) return;
  const { field, timer } = typing;
  clearTimeout(timer);
  typing = null;
  if (!field.checkValidity()) return;
  const isEdit = field.tagName === "INPUT" && field.name in state();
  const reset = field.name === "metrics" ? {} : { page: "", group: "" };
  go({ [field.name]: field.value, ...reset }, isEdit);
}

function move(by) {
  const items = [...document.querySelectorAll("#groups a")];
  const at = items.findIndex((item) => item.dataset.id === state().group);
  const next = items[(state().group ? at : 0) + by];
  if (!next) return;
  next.focus();
  go({ group: next.dataset.id }, true);
}

const KEYS = {
  j: () => move(1),
  k: () => move(-1),
  n: () => $("#next").click(),
  p: () => $("#previous").click(),
  f: () => $("#follow")?.click(),
  x: () => $("#clear").click(),
  r: () => $("#to-rollouts").click(),
  c: () => $("#to-curves").click(),
  "/": () => $("main:not([hidden]) [type=search]").focus(),
};
const KEYS_IN_THE_LIST = { ArrowDown: KEYS.j, ArrowUp: KEYS.k };

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (target.matches("input, select")) {
    if (key !== "Escape" && !(key === "Enter" && target.matches("input"))) return;
    commit();
    target.blur();
  } else {
    const action = KEYS[key] ?? (target.closest("#groups") && KEYS_IN_THE_LIST[key]);
    if (!action) return;
    action();
  }
  event.preventDefault();
});

addEventListener("input", ({ target: field }) => {
  if (typing?.field !== field) commit();
  clearTimeout(typing?.timer);
  typing = { field, timer: setTimeout(commit, field.matches("select") ? 0 : TYPING_MS) };
});

// A group that is being read must stay when a new step takes its place at the top of the list.
for (const kind of ["pointerdown", "wheel", "focusin"]) {
  $("#group").addEventListener(kind, () => {
    const shown = $("#groups [aria-current=true]");
    if (shown && !state().group) go({ group: shown.dataset.id }, true);
  }, { passive: true });
}

addEventListener("hashchange", navigated);
document.addEventListener("visibilitychange", poll);
navigated();
