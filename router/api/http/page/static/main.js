// Starts the page: the mesh, the chat, and the switch between them.

import { startChat } from "./chat/chat.js";
import { byId } from "./lib/dom.js";
import { askForKey, currentKey } from "./lib/key.js";
import { watchMesh } from "./mesh/watch.js";

const viewButtons = document.querySelectorAll(".views button");

function showView(name) {
  document.body.dataset.view = name;
  for (const button of viewButtons) button.setAttribute("aria-pressed", button.value === name);
}

for (const button of viewButtons) button.addEventListener("click", () => showView(button.value));
byId("change-key").addEventListener("click", () => askForKey());

const chat = startChat();
watchMesh((mesh) => {
  chat.offerModels(mesh.models);
  byId("change-key").hidden = !currentKey();
});
