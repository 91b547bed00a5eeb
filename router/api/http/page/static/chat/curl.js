// Writes a chat request as a command for a POSIX shell.

import { urlOf } from "../lib/api.js";
import { currentKey } from "../lib/key.js";
import { CHAT_PATH } from "./stream.js";

/** The body is a here-document, since Linux limits an argument to 128 KiB. The key is left out. */
export function curlOf(request) {
  const words = [
    `curl -N '${urlOf(CHAT_PATH).replaceAll("'", "%27")}'`,
    "-H 'content-type: application/json'",
    currentKey() && '-H "authorization: Bearer $KVRELAY_API_KEY"',
    "--data-binary @- <<'EOF'",
  ];
  return `${words.filter(Boolean).join(" \\\n  ")}\n${forTerminal(JSON.stringify(request, null, 2))}\nEOF\n`;
}

/** Escapes the control characters that JSON allows, and that a terminal would act on. */
function forTerminal(json) {
  return json.replace(/[\x7f-\x9f]/g, (character) => `\\u00${character.charCodeAt(0).toString(16)}`);
}
