// The Markdown within a line: code, links and emphasis.

import { h } from "../lib/dom.js";

const MAX_DEPTH = 6;
const SAFE_URL = /^(https?:\/\/|mailto:)/i;

// Each span has a longest length, so that marks which never close cost little.
const SPANS = [
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
  /!?\[(?<label>[^[\]\n]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
  /(?<url>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?'")\]*])/,
  /(?<!\*)(?<stars>\*{1,3})(?<starred>[^\s*](?:.{0,1000}?[^\s*])??)\k<stars>(?!\*)/,
  /\*\*(?<bold>[^\s*].{0,1000}?\*|\*[^\s*].{0,1000}?[^\s*])\*\*/, // with emphasis at one of its ends
  /(?<![\p{L}\p{N}_])(?<lines>_{1,3})(?<lined>[^\s_](?:.{0,1000}?[^\s_])??)\k<lines>(?![\p{L}\p{N}_])/u,
  /~~(?<struck>[^\s~].{0,1000}?)~~/,
];
const ANY_SPAN = new RegExp(SPANS.map((span) => span.source).join("|"), "gsu");

/** Returns strings and elements. */
export function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(ANY_SPAN)) {
    parts.push(text.slice(end, match.index), spanOf(match, (inner) => inline(inner, depth + 1)));
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)];
}

function spanOf(match, parse) {
  const { escaped, code, label, target, url, stars, starred, bold, lines, lined, struck } = match.groups;
  if (escaped) return escaped;
  if (code) return h("code", {}, code);
  // A picture becomes a link too. Loading it would tell its host what the model has written.
  if (target) return SAFE_URL.test(target) ? link(target, label ? parse(label) : target) : match[0];
  if (url) return link(url, url);
  if (struck) return h("del", {}, parse(struck));
  if (bold) return h("strong", {}, parse(bold));
  const content = parse(starred ?? lined);
  const numMarks = (stars ?? lines).length;
  if (numMarks === 1) return h("em", {}, content);
  return h("strong", {}, numMarks === 3 ? h("em", {}, content) : content);
}

function link(href, content) {
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
}
