// The API key: asks for it, and keeps it until the tab closes.

import { h } from "./dom.js";

// Routers behind different prefixes of one host have their own keys.
const STORAGE_NAME = `kvrelay key for ${new URL(".", location.href).pathname}`;

let key = withStorage((storage) => storage.getItem(STORAGE_NAME)) ?? "";
let asking = null;

export const currentKey = () => key;

/** Shows the dialog, and resolves to whether a key was given. Callers at one time share it. */
export function askForKey({ refused = false } = {}) {
  asking ??= new Promise((resolve) => {
    const dialog = keyDialog(refused && key !== "");
    dialog.addEventListener("close", () => {
      dialog.remove();
      asking = null;
      resolve(dialog.returnValue === "given");
    });
    document.body.append(dialog);
    dialog.showModal();
  });
  return asking;
}

function keyDialog(wasWrong) {
  const input = h("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*", // a header can carry nothing else
    title: "A key has ASCII letters, digits and signs, and no spaces.",
  });
  const keep = () => {
    key = input.value.trim();
    withStorage((storage) => storage.setItem(STORAGE_NAME, key));
  };
  return h("dialog", { class: "card", "aria-labelledby": "key-title" },
    h("form", { method: "dialog", onsubmit: keep },
      h("h2", { id: "key-title" }, "This server needs a key"),
      h("p", { class: "dim" }, "It was given as --api-key or KVRELAY_API_KEY. This tab keeps it until it is closed."),
      wasWrong && h("p", { class: "notice bad", role: "alert" }, "The server refused that key."),
      h("label", {}, "API key", input),
      h("button", { class: "primary", value: "given" }, "Connect"),
    ),
  );
}

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // a browser that blocks cookies refuses storage too
  }
}
