// Shows an attached document or picture.

import { h } from "../lib/dom.js";
import { size } from "../lib/format.js";

const PREVIEW_CHARACTERS = 80;
const ENCODINGS = [
  "windows-1250", "windows-1251", "windows-1252", "windows-1253", "windows-1254", "windows-1255",
  "windows-1256", "windows-1257", "windows-1258", "windows-874", "iso-8859-2", "iso-8859-15",
  "koi8-r", "koi8-u", "macintosh", "shift_jis", "euc-jp", "euc-kr", "gb18030", "big5", "utf-8",
];

/** One that has not been sent yet has `edit`, with the functions `remove` and `setEncoding`. */
export function attachmentView(attachment, edit = null) {
  const { kind, name, bytes, url, encoding } = attachment;
  return h("li", { class: "attachment" },
    kind === "picture" && h("img", { src: url, alt: "" }),
    h("span", { class: "name", title: name }, name),
    h("span", { class: "dim" }, size(bytes.length)),
    edit && h("button", { type: "button", class: "quiet", "aria-label": `Remove ${name}`, onclick: edit.remove }, "×"),
    edit && encoding && encodingChoice(attachment, edit.setEncoding),
  );
}

function encodingChoice({ text, encoding }, setEncoding) {
  const firstUnsure = Math.max(text.search(/[^\0-\x7f]/) - 10, 0);
  return h("div", { class: "encoding notice warn" },
    h("label", {},
      "It is not Unicode. Read it as",
      h("select", { onchange: (event) => setEncoding(event.target.value) },
        ENCODINGS.map((name) => h("option", { selected: name === encoding }, name)),
      ),
    ),
    h("q", {}, text.slice(firstUnsure, firstUnsure + PREVIEW_CHARACTERS)),
  );
}
