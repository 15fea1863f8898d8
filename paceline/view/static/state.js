// Keeps all of the page's state in the URL's fragment, and asks the server for what it shows.

export const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

const encoded = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== ""));

/** Returns a link to the present state with these changes. An empty value removes its key. */
export const link = (changes) => `#${encoded({ ...state(), ...changes })}`;

/** Changes the state. With `replace`, the Back button skips the state that is left. */
export function go(changes, replace = false) {
  location[replace ? "replace" : "assign"](link(changes));
}

const answers = new Map();

/** Fetches a route's JSON, unless the last answer was to the same question at the same `stamp`. */
export async function ask(route, parameters, stamp) {
  const url = `${location.origin}${location.pathname}api/${route}?${encoded(parameters)}`;
  const key = JSON.stringify([url, stamp]);
  if (answers.get(route)?.key !== key) {
    const response = await fetch(url, { signal: AbortSignal.timeout(120_000) }).catch(() => {
      throw new Error("paceline view does not answer. This page keeps trying.");
    });
    if (response.status >= 500) throw new Error(await response.text());
    const answer = response.ok ? await response.json() : new Error(await response.text());
    answers.set(route, { key, answer });
  }
  const { answer } = answers.get(route);
  if (answer instanceof Error) throw answer;
  return answer;
}
