// Shows one group: its prompt and answer, and each completion or episode, best first.

import { counted, figure, h, marked } from "./dom.js";

export function groupView(group, search) {
  const text = (kind, content) => content && h(`pre.${kind}`, {}, marked(content, search));
  const labelled = (kind, label, ...body) => h(`div.turn.${kind}`, {}, h("h4", {}, label), h("div", {}, body));
  const turn = ({ role, reasoning, text: content, calls }) =>
    labelled(["assistant", "tool"].includes(role) ? role : "given", role,
      text("reasoning", reasoning), text("content", content), calls.map((call) => text("call", call)));

  function rollout(one) {
    // An episode most often opens with the prompt, which is shown above.
    const repeats = group.prompt.every((given, n) => given.text === one.messages[n]?.text);
    const messages = one.messages.slice(repeats ? group.prompt.length : 0);
    const sampled = text("content", one.completion) || h("p.soft", {}, "No text.");
    return h("details.rollout", { open: "" }, h("summary", {}, facts(one)),
      messages.length ? messages.map(turn) : sampled,
      messages.length && h("details", {}, h("summary.soft", {}, "As sampled"), sampled),
      Object.entries(one.extra ?? {}).map(([name, value]) =>
        labelled("extra", name, text("content", value))));
  }

  const ranked = group.rollouts.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity));
  return [
    h("header", {},
      h("h2", {}, `Step ${figure(group.step)} · prompt ${group.prompt_id}`),
      h("p.soft", {}, `${group.environment} · epoch ${group.epoch} · ${counted(ranked.length, "rollout")}`),
      h("a", { id: "follow" }, "Follow this prompt")),
    h("section", {},
      group.prompt.map(turn),
      group.answer && labelled("answer", "answer", text("content", group.answer))),
    ranked.map(rollout),
  ];
}

function facts({ reward, rewards, advantage, tokens, lag, finish_reason }) {
  const scores = Object.entries(rewards ?? {});
  const isTheReward = scores.length === 1 && scores[0][1] === reward;
  const sign = advantage > 0 ? "up" : advantage < 0 ? "down" : "level";
  return [
    h("b", {}, reward === null ? "unscored" : `reward ${figure(reward)}`),
    advantage !== null && h(`span.tag.${sign}`, {}, `advantage ${advantage > 0 ? "+" : ""}${figure(advantage)}`),
    !isTheReward && scores.map(([name, score]) => h("span.tag", {}, `${name} ${figure(score)}`)),
    h("span.soft", {}, [
      finish_reason === "length" && "cut off",
      counted(tokens, "token"),
      lag !== null && `lag ${lag}`,
    ].filter(Boolean).join(" · ")),
  ];
}
