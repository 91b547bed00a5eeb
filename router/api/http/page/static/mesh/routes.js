// The routes that the router has open or has lately used, and their table.

import { h } from "../lib/dom.js";
import { duration, whole } from "../lib/format.js";

const MOST_ROWS = 8;

/** Returns each route's nodes, its open `prompts` and `streams`, and its `latest` first token. */
export function routesOf(model, decodes) {
  const routes = new Map();
  function find(prefill, decode) {
    const key = [...prefill, decode].join(" ");
    if (!routes.has(key)) routes.set(key, { key, prefill, decode, prompts: [], streams: 0, latest: null });
    return routes.get(key);
  }
  for (const node of decodes) {
    for (const open of node.routes) Object.assign(find(open.prefill, node.address), open);
  }
  for (const first of model?.first_tokens ?? []) find(first.prefill, first.decode).latest = first;
  return [...routes.values()];
}

export function routesView(routes) {
  if (!routes.length) return null;
  const numOpen = (route) => route.prompts.length + route.streams;
  const age = (route) => route.latest?.age_seconds ?? 0;
  const shown = routes.toSorted((a, b) => numOpen(b) - numOpen(a) || age(a) - age(b)).slice(0, MOST_ROWS);
  const title = routes.length > shown.length ? `Routes: the busiest ${shown.length} of ${routes.length}` : "Routes";
  return h("div", { class: "routes card", "data-key": "routes" },
    h("table", {},
      h("thead", {}, h("tr", {}, [title, "Prompts", "Streams", "Last TTFT"].map((name) => h("th", {}, name)))),
      h("tbody", {}, shown.map(rowView)),
    ),
  );
}

function rowView({ prefill, decode, prompts, streams, latest }) {
  return h("tr", {},
    h("td", {}, routeView(prefill, decode)),
    h("td", {}, whole(prompts.length)),
    h("td", {}, whole(streams)),
    h("td", {}, latest ? duration(latest.ttft_seconds) : "–"),
  );
}

/** Names a route's nodes in their colours. Without prefill nodes, the decode node computes the prompt. */
export function routeView(prefill, decode) {
  const stop = (role, name) => h("span", { class: `stop ${role}`, title: `The ${role} node` }, name);
  return h("span", { class: "route mono" },
    prefill.map((address) => [stop("prefill", address), " → "]),
    stop("decode", decode),
    prefill.length === 0 && " (local)",
  );
}
