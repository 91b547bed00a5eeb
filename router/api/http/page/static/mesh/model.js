// One model's section: its plots, the drawing of its nodes, and its routes.

import { h, svg } from "../lib/dom.js";
import { counted, sum, whole } from "../lib/format.js";
import { nodeView, stateBadge } from "./node.js";
import { plotsView } from "./plots.js";
import { routesOf, routesView } from "./routes.js";

const MOST_CARDS = 3; // in a column. More nodes get a line each, which opens into the card

const byAddress = new Intl.Collator("en", { numeric: true });

/** Sorts the nodes by model. Those that have joined none go with a lone model, or else by themselves. */
export function groupsOf(models, nodes) {
  const sorted = nodes.toSorted((a, b) => byAddress.compare(a.address, b.address));
  const serves = (node, model) => model.nodes.includes(node.address);
  const strays = sorted.filter((node) => !models.some((model) => serves(node, model)));
  if (models.length === 1) return [groupOf(models[0], sorted)];
  const groups = models.map((model) => groupOf(model, sorted.filter((node) => serves(node, model))));
  return strays.length ? [...groups, groupOf(null, strays)] : groups;
}

function groupOf(model, nodes) {
  const prefills = nodes.filter((node) => node.role === "prefill");
  const decodes = nodes.filter((node) => node.role === "decode");
  const isDense = Math.max(prefills.length, decodes.length) > MOST_CARDS;
  return { model, nodes, prefills, decodes, isDense, routes: routesOf(model, decodes) };
}

export function groupView(group) {
  const { model, nodes } = group;
  return h("section", { class: "model" },
    heading(group),
    model?.reason && h("p", { class: "notice bad" }, model.reason),
    model && nodes.length > 0 && plotsView(model),
    nodes.length > 0 && stageView(group),
    routesView(group.routes),
  );
}

function heading({ model, nodes }) {
  const numDown = nodes.filter((node) => node.state === "down").length;
  const adapters = Object.keys(model?.adapters ?? {});
  const facts = [
    model?.task,
    counted(nodes.length, "node"),
    adapters.length && `adapters: ${adapters.join(", ")}`,
  ];
  return h("header", {},
    h("h2", {}, model?.name ?? "Nodes without a model"),
    model && stateBadge(model.state),
    numDown > 0 && h("span", { class: "badge bad" }, `${counted(numDown, "node")} down`),
    h("span", { class: "dim facts" }, facts.filter(Boolean).join(" · ")),
  );
}

/** Lays the nodes out as the data flows: KV from prefill to decode, and tokens on to the router. */
function stageView(group) {
  const { model, prefills, decodes, isDense } = group;
  const column = (role, title, cards) =>
    cards.length > 0 && h("div", { class: `column ${role}`, "data-key": role }, h("h3", {}, title), cards);
  const cardsOf = (nodes) => nodes.map((node) => nodeView(node, { isDense, hasPasses: model?.task === "generate" }));
  // A change of density makes new elements, so that the cards open or close.
  return h("div", { class: `stage ${isDense ? "dense" : ""}`, "data-key": `stage ${isDense}` },
    column("prefill", "Prefill", cardsOf(prefills)),
    column("decode", "Decode", cardsOf(decodes)),
    column("router", "Router", model ? [routerView(group)] : []),
    svg("svg", { class: "links", "aria-hidden": "true", "data-key": "links", "data-drawn-apart": true }),
  );
}

function routerView({ model, routes }) {
  const figure = (name, number) =>
    h("div", { class: "figure" }, h("span", { class: "dim" }, name), h("b", {}, whole(number)));
  return h("div", { class: "node card", "data-key": "router" },
    h("div", { class: "head" }, h("span", { class: "address mono", title: location.host }, location.host)),
    h("div", { class: "body" },
      figure("Requests", model.open_requests),
      model.task === "generate" && [
        figure("Prompts", sum(routes.map((route) => route.prompts.length))),
        figure("Streams", sum(routes.map((route) => route.streams))),
      ],
    ),
  );
}
