// The lines between a model's cards: KV between nodes, and tokens to the router.

import { patch, svg } from "../lib/dom.js";
import { percent, size, sum } from "../lib/format.js";
import { nodeKey } from "./rates.js";

const RECENT_SECONDS = 3; // so that a request which fell between two polls is seen too
const STATES = ["idle", "recent", "active", "failed"]; // a later one wins, and is drawn on top

/** Draws the links of a group into its section, which must have been laid out. */
export function drawLinks(section, group) {
  const canvas = section.querySelector(".links");
  if (!canvas) return;
  const origin = canvas.getBoundingClientRect();
  const cards = [...section.querySelectorAll(".node")];
  const ports = new Map(cards.map((card) => [card.dataset.key, portsOf(card, origin)]));
  // Among many nodes, one that is pointed at has the drawing to itself.
  const chosen = section.querySelector(".dense details:is(:hover, :has(:focus-visible))")?.dataset.key;
  const links = linksOf(group)
    .filter(({ from, to }) => ports.has(from) && ports.has(to))
    .filter(({ from, to }) => !chosen || from === chosen || to === chosen);
  links.sort((a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state));
  patch(canvas, links.map((link) => linkView(link, ports.get(link.from), ports.get(link.to), group.isDense)));
}

function linksOf({ model, prefills, decodes, nodes, routes, isDense }) {
  const links = new Map();
  function add(from, to, state, label = "") {
    const key = `${from} > ${to}`;
    const outranks = !links.has(key) || STATES.indexOf(state) > STATES.indexOf(links.get(key).state);
    if (outranks && from !== to) links.set(key, { key, from, to, state, label });
  }

  const hasRoutes = model?.task === "generate"; // any other's calls need one node at a time
  const isUp = (node) => node.state !== "down";
  for (const node of (decodes.length ? decodes : prefills).filter(isUp)) {
    add(node.key, "router", !hasRoutes && node.running ? "active" : "idle");
  }
  for (const prefill of isDense ? [] : prefills.filter(isUp)) {
    for (const decode of decodes.filter(isUp)) add(prefill.key, decode.key, "idle");
  }
  for (const route of routes) {
    const decodeKey = nodeKey("decode", route.decode);
    const stops = [...route.prefill.map((address) => nodeKey("prefill", address)), decodeKey];
    const isRecent = route.latest?.age_seconds < RECENT_SECONDS;
    if (route.streams || isRecent) add(decodeKey, "router", route.streams ? "active" : "recent");
    if (!route.prompts.length && !isRecent) continue;
    const label = kvRate(route, decodes.find((node) => node.key === decodeKey));
    stops.slice(1).forEach((to, i) => {
      add(stops[i], to, route.prompts.length ? "active" : "recent", to === decodeKey ? label : "");
    });
  }
  for (const node of nodes) {
    for (const peer of Object.keys(node.failed_links)) add(nodeKey("prefill", peer), node.key, "failed", "failed");
  }
  return [...links.values()];
}

/** Says how fast KV arrives, if this route's sender is the decode node's only one. Else how much has come. */
function kvRate(route, decode) {
  if (!decode || !route.prompts.length) return "";
  const isFetching = (each) => each.prompts.length && each.prefill.length;
  const senders = new Set(decode.routes.filter(isFetching).map((each) => each.prefill.at(-1)));
  if (senders.size === 1) return decode.kvBytesPerSecond ? `${size(decode.kvBytesPerSecond)}/s` : "KV";
  const passes = decode.passes.filter((pass) => route.prompts.includes(pass.request_id));
  const tokens = (pass) => pass.end - pass.begin;
  const share = sum(passes.map((pass) => pass.share * tokens(pass))) / sum(passes.map(tokens));
  return `KV ${percent(share || 0)}`;
}

/** Returns where lines meet a card: at the sides of its first line. */
function portsOf(card, origin) {
  const box = card.getBoundingClientRect();
  const head = card.querySelector(".head").getBoundingClientRect();
  return { left: box.left - origin.left, right: box.right - origin.left, y: head.top + head.height / 2 - origin.top };
}

function linkView(link, from, to, isDense) {
  const carries = link.to === "router" ? "tokens" : "kv";
  const isAcross = to.left > from.right;
  const path = isAcross ? across(from, to) : around(from, to, carries === "kv" ? "left" : "right");
  const middle = { x: (from.right + to.left) / 2, y: (from.y + to.y) / 2 - 8 };
  return svg("g", { class: `link ${carries} ${link.state}`, "data-key": link.key },
    svg("path", { d: path }),
    link.label && isAcross && !isDense && svg("text", middle, link.label),
  );
}

function across(from, to) {
  const x = (from.right + to.left) / 2;
  return `M${from.right},${from.y} C${x},${from.y} ${x},${to.y} ${to.left},${to.y}`;
}

/** Joins two cards of one column through the margin, as in a chain, or on a phone. */
function around(from, to, side) {
  const reach = Math.min(8 + Math.abs(to.y - from.y) / 40, 16);
  const x = from[side] + (side === "left" ? -reach : reach);
  const turn = Math.sign(to.y - from.y) * Math.min(reach, Math.abs(to.y - from.y) / 2);
  const leave = `M${from[side]},${from.y} Q${x},${from.y} ${x},${from.y + turn}`;
  return `${leave} V${to.y - turn} Q${x},${to.y} ${to[side]},${to.y}`;
}
