// Shows one group: its prompt and answer, and each completion or episode, best first.

import { counted, figure, h, marked } from "./dom.js";

const COLOURED = ["assistant", "tool"];

export function groupView(group, search) {
  const pre = (text) => (text ? h("pre", {}, marked(text, search)) : h("p.soft", {}, "No text."));
  const labelled = (kind, label, text) => h(`div.turn.${kind}`, {}, h("h4", {}, label), pre(text));
  const turn = ({ role, text }) => labelled(COLOURED.includes(role) ? role : "given", role, text);

  function rollout({ messages, completion, extra, ...rest }) {
    // An episode most often opens with the prompt, which is shown above.
    const repeats = group.prompt.every((given, n) => given.text === messages[n]?.text);
    const replies = messages.filter((one) => one.role === "assistant").map((one) => one.text);
    const isCut = messages.length && replies.join("\n").length < completion.length;
    return h("details.rollout", { open: "" }, h("summary", {}, facts(rest)),
      messages.length ? messages.slice(repeats ? group.prompt.length : 0).map(turn) : pre(completion),
      isCut && h("details", {}, h("summary.soft", {}, "All of the sampled text"), pre(completion)),
      Object.entries(extra ?? {}).map(([name, text]) => labelled("extra", name, text)));
  }

  const ranked = group.rollouts.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity));
  return [
    h("header", {},
      h("h2", {}, `Step ${figure(group.step)} · prompt ${group.prompt_id}`),
      h("p.soft", {}, `${group.environment} · epoch ${group.epoch} · ${counted(ranked.length, "rollout")}`),
      h("a", { id: "follow" }, "Follow this prompt")),
    h("section", {},
      group.prompt.map(turn),
      group.answer && labelled("answer", "answer", group.answer)),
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
