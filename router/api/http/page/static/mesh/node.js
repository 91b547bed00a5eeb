// One node's card: its state, load, cache tiers and passes.

import { h } from "../lib/dom.js";
import { duration, percent, short, size, whole } from "../lib/format.js";

const MOST_PASSES = 3;
const TONES = { ready: "good", down: "bad", failed: "bad", unloaded: "" };
const PASS_VERBS = { computing: "Computing", receiving: "Receiving", paused: "Paused" };

export function stateBadge(state) {
  return h("span", { class: `badge ${TONES[state] ?? "warn"}` }, state);
}

export function nodeView(node, { isDense, hasPasses }) {
  const isUp = node.state !== "down";
  return h("details", { class: `node card ${node.state}`, "data-key": node.key, open: !isDense },
    h("summary", {},
      h("span", { class: "head" },
        h("span", { class: "address mono", title: node.address }, node.address),
        node.state === "ready" && isDense ? glance(node) : stateBadge(node.state),
      ),
      problemsOf(node).map((problem) => h("span", { class: "problem" }, problem)),
      isDense && node.passes.length > 0 && bar("Its first pass", node.passes[0].share),
    ),
    isUp && h("div", { class: "body" }, hardware(node), load(node), caches(node), hasPasses && passes(node)),
  );
}

function problemsOf(node) {
  return [
    node.reason,
    ...Object.entries(node.failed_links).map(([peer, why]) => `No KV from ${peer}: ${why}`),
    node.picture_refusal && `It takes no pictures: ${node.picture_refusal}`,
    node.store?.failure && `Its KV store ${node.store.failure}`,
  ].filter(Boolean);
}

/** What a closed card shows: its requests, its load and its memory. */
function glance(node) {
  const requests = node.running + node.waiting;
  return h("span", { class: "glance" },
    h("span", { class: "dim", title: "Requests" }, requests > 0 && whole(requests)),
    h("span", { class: "bars" }, bar("Busy", node.busy), memoryBar(node)),
  );
}

function hardware(node) {
  const parts = [node.device, node.kernels, node.cpus && `CPUs ${node.cpus}`];
  return h("p", { class: "dim" }, parts.filter(Boolean).join(" · "));
}

function load(node) {
  const backlog = node.backlog_seconds >= 0.05 && `${duration(node.backlog_seconds)} of work`;
  const queue = [`${whole(node.running)} running`, `${whole(node.waiting)} waiting`, backlog];
  return meter("Busy", percent(node.busy), bar("Busy", node.busy), queue.filter(Boolean).join(" · "));
}

function caches(node) {
  const { store } = node;
  const used = node.kv_tokens_held + node.kv_tokens_cached;
  const hits = (tier) => `${short(node[`${tier}_hit_tokens`])} reused`;
  return [
    node.kv_tokens_total > 0 && meter(
      "Memory",
      `${short(used)} of ${short(node.kv_tokens_total)} tokens`,
      memoryBar(node),
      `${short(node.kv_tokens_held)} held · ${short(node.kv_tokens_cached)} cached · ${hits("memory")}`,
    ),
    store && meter(
      "Disk",
      `${size(store.stored_bytes)} of ${size(store.max_bytes)}`,
      bar("Disk", 0, store.stored_bytes / store.max_bytes),
      hits("disk"),
    ),
    node.peer_hit_tokens > 0 && meter("Peers", hits("peer")),
  ];
}

function passes(node) {
  // A card that kept changing its height would move all those below it.
  if (!node.passes.length) {
    return h("div", { class: "pass none" }, meter("No pass", "", bar("No pass", 0), "It has no prompt under way"));
  }
  const more = node.passes.length - MOST_PASSES;
  return [
    node.passes.slice(0, MOST_PASSES).map(passView),
    more > 0 && h("p", { class: "dim" }, `and ${whole(more)} more`),
  ];
}

function passView(pass) {
  const left = pass.state === "computing" ? ` · ${duration(pass.remaining_seconds)} left` : "";
  const verb = PASS_VERBS[pass.state] ?? "Pass";
  const note = `tokens ${whole(pass.begin)}–${whole(pass.end)}${left}`;
  return h("div", { class: `pass ${pass.state}`, "data-key": `${pass.request_id} ${pass.begin}` },
    meter(verb, percent(pass.share), bar(verb, pass.share), note),
  );
}

function meter(name, value, drawing, note) {
  return h("div", { class: "meter" },
    h("div", { class: "figure" }, h("span", {}, name), h("b", {}, value)),
    drawing,
    note && h("p", { class: "dim" }, note),
  );
}

function memoryBar(node) {
  const total = node.kv_tokens_total;
  return bar("Memory", node.kv_tokens_held / total, node.kv_tokens_cached / total);
}

/** Draws a share of a whole, and after it a paler one. */
function bar(name, share, paleShare = 0) {
  const part = (value) => h("i", { style: `width: ${(100 * (value || 0)).toFixed(1)}%` });
  const label = `${name}: ${percent(share + paleShare || 0)}`;
  return h("span", { class: "bar", role: "img", "aria-label": label, title: label }, part(share), part(paleShare));
}
