// A form that sends one operation to this router, and shows the reply as it comes.

import { send, textOf } from "../lib/api.js";
import { h } from "../lib/dom.js";

const MAX_SHOWN_CHARACTERS = 200_000;

// A body starts with those of these that its schema has, and needs.
const EXAMPLES = {
  messages: [{ role: "user", content: "Hello" }],
  prompt: "Once upon a time",
  input: "Hello",
  query: "What is a KV cache?",
  documents: ["Attention keeps keys and values.", "Bread needs yeast."],
  text_1: "What is a KV cache?",
  text_2: "Attention keeps keys and values.",
  tokens: [100, 200],
};
const LENGTH_FIELDS = ["max_completion_tokens", "max_output_tokens", "max_tokens"];

export function trialView(operation, schemas) {
  const [object] = operation.schema ? schemas.objectsIn(operation.schema) : [];
  const isForm = operation.mediaType === "multipart/form-data";
  const result = h("div", { class: "result", "aria-live": "polite" });
  let running = null;

  function onsubmit(event) {
    event.preventDefault();
    running?.abort();
    running = new AbortController();
    const { path, options } = requestOf(operation, new FormData(event.target), isForm);
    showReply(result, path, { ...options, signal: running.signal });
  }
  return h("form", { class: "trial", onsubmit },
    operation.parameters.map(({ name, required }) => h("label", {}, name, h("input", { name, required }))),
    object && (isForm ? formFields(object) : jsonField(object)),
    h("button", { class: "primary" }, "Send"),
    result,
  );
}

function jsonField({ properties, required = [] }) {
  const body = Object.fromEntries(required.map((name) => [name, EXAMPLES[name] ?? null]));
  const lengthField = LENGTH_FIELDS.find((name) => name in properties);
  if (lengthField) body[lengthField] = 32;
  const text = JSON.stringify(body, null, 2);
  const rows = text.split("\n").length;
  return h("label", {}, "Request", h("textarea", { name: "body", class: "mono", rows, spellcheck: "false" }, text));
}

function formFields({ properties, required = [] }) {
  return Object.entries(properties).map(([name, schema]) => {
    const type = schema.format === "binary" || schema.contentMediaType ? "file" : "text";
    return h("label", {}, name, h("input", { name, type, required: required.includes(name) }));
  });
}

function requestOf({ path, method, mediaType }, fields, isForm) {
  const filled = path.slice(1).replace(/\{(\w+)\}/g, (_, name) => encodeURIComponent(fields.get(name)));
  if (!mediaType) return { path: filled, options: { method } };
  const headers = { "content-type": mediaType };
  if (!isForm) return { path: filled, options: { method, headers, body: fields.get("body") } };
  for (const [name, value] of [...fields]) {
    if (value === "") fields.delete(name);
  }
  return { path: filled, options: { method, body: fields } };
}

async function showReply(result, path, options) {
  result.replaceChildren(h("p", { class: "dim" }, "Waiting…"));
  try {
    const reply = await send(path, options);
    const output = h("pre", { tabindex: 0 });
    result.replaceChildren(h("span", { class: `badge ${reply.ok ? "good" : "bad"}` }, reply.status), output);
    let text = "";
    for await (const piece of textOf(reply)) {
      if (text.length < MAX_SHOWN_CHARACTERS) output.append(piece);
      text += piece;
    }
    const isJson = reply.headers.get("content-type")?.startsWith("application/json");
    const whole = isJson ? JSON.stringify(JSON.parse(text), null, 2) : text;
    output.textContent = whole.slice(0, MAX_SHOWN_CHARACTERS);
    if (whole.length > MAX_SHOWN_CHARACTERS) output.append("\n… (cut short)");
  } catch (error) {
    if (!options.signal.aborted) result.append(h("p", { class: "notice bad" }, error.message));
  }
}
