// A button that copies text.

import { h } from "./dom.js";

const CONFIRM_MS = 1500;

/** `getText` is called at the click, with the button. */
export function copyButton(label, getText) {
  async function onclick({ currentTarget: button }) {
    button.dataset.result = (await copy(getText(button))) ? "Copied" : "Cannot copy";
    setTimeout(() => delete button.dataset.result, CONFIRM_MS);
  }
  return h("button", { type: "button", class: "quiet copy", onclick }, label);
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyByCommand(text); // plain HTTP beyond localhost has no navigator.clipboard
  }
}

function copyByCommand(text) {
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  return copied;
}
