// Turns the Markdown that models write into elements. HTML in it stays text.

import { copyButton } from "../lib/copy.js";
import { h } from "../lib/dom.js";
import { inline } from "./inline.js";

const MAX_DEPTH = 12; // of lists and quotes in each other

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})(.*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [h("p", {}, lines.join("\n"))];
  const reader = new LineReader(lines);
  const found = [];
  while (!reader.isDone) {
    if (isBlank(reader.peek())) reader.take();
    else found.push((blockAt(reader) ?? paragraph)(reader, depth));
  }
  return found;
}

/** Returns the function that reads the block which begins here, unless that is a paragraph. */
function blockAt(reader) {
  const line = reader.peek();
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(reader.peek(1))) return table;
  return null;
}

function paragraph(reader) {
  const lines = reader.takeWhile((line) => !isBlank(line) && !blockAt(reader));
  return h("p", {}, inline(lines.join("\n")));
}

/** A fence that is not closed runs to the end, as it does while it streams. */
function code(reader) {
  const [, indent, fence, language] = FENCE.exec(reader.take());
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const lines = reader.takeWhile((line) => !closes(line)).map((line) => dedent(line, indent.length));
  reader.take();
  const copy = copyButton("Copy", (button) => button.closest(".code").querySelector("pre").textContent);
  return h("div", { class: "code" },
    h("div", { class: "language dim" }, h("span", {}, language.trim()), copy),
    h("pre", { dir: "ltr" }, h("code", {}, lines.join("\n"))),
  );
}

function heading(reader) {
  const [, marks, text] = HEADING.exec(reader.take());
  return h(`h${Math.min(marks.length + 2, 6)}`, {}, inline(text)); // below the page's own
}

function rule(reader) {
  reader.take();
  return h("hr", {});
}

function quote(reader, depth) {
  const lines = reader.takeWhile((line) => QUOTE.test(line));
  return h("blockquote", {}, blocks(lines.map((line) => line.replace(QUOTE, "")), depth + 1));
}

function list(reader, depth) {
  const [, indent, start] = ITEM.exec(reader.peek());
  const isInside = (line) => isBlank(line) || indentOf(line) >= indent.length + 2;
  const isSibling = (item) => item && (item[2] === undefined) === (start === undefined);
  const items = [];
  while (isSibling(ITEM.exec(reader.peek())) && !RULE.test(reader.peek())) {
    const [marker] = ITEM.exec(reader.peek());
    const first = reader.take().slice(marker.length);
    const rest = reader.takeWhile(isInside).map((line) => dedent(line, marker.length));
    items.push(h("li", {}, blocks([first, ...rest], depth + 1)));
  }
  return start === undefined ? h("ul", {}, items) : h("ol", { start }, items);
}

function table(reader) {
  const names = cellsOf(reader.take());
  const alignments = cellsOf(reader.take()).map(alignmentOf);
  const rows = reader.takeWhile((line) => line.includes("|")).map(cellsOf);
  const row = (tag, cells) => h("tr", {}, cells.map((cell, i) => h(tag, { class: alignments[i] }, inline(cell))));
  return h("div", { class: "table" },
    h("table", {}, h("thead", {}, row("th", names)), h("tbody", {}, rows.map((cells) => row("td", cells)))),
  );
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function alignmentOf(rule) {
  if (!rule.endsWith(":")) return null;
  return rule.startsWith(":") ? "centre" : "right";
}

const isBlank = (line) => line.trim() === "";
const indentOf = (line) => /^ */.exec(line.replace(/^\t/, "    "))[0].length;

function dedent(line, width) {
  return line.slice(Math.min(line.startsWith("\t") ? 1 : indentOf(line), width));
}

class LineReader {
  #lines;
  #next = 0;

  constructor(lines) {
    this.#lines = lines;
  }

  get isDone() {
    return this.#next >= this.#lines.length;
  }

  /** Past the end, lines are empty. */
  peek(ahead = 0) {
    return this.#lines[this.#next + ahead] ?? "";
  }

  take() {
    const line = this.peek();
    this.#next += 1;
    return line;
  }

  takeWhile(test) {
    const taken = [];
    while (!this.isDone && test(this.peek())) taken.push(this.take());
    return taken;
  }
}
