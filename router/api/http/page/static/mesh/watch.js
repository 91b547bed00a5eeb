// Asks for /mesh once a second while the tab is visible, and draws it.

import { call } from "../lib/api.js";
import { byId, h, patch } from "../lib/dom.js";
import { askForKey } from "../lib/key.js";
import { drawLinks } from "./links.js";
import { groupsOf, groupView } from "./model.js";
import { Rates } from "./rates.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 8000;

const models = byId("models");
const connection = byId("connection");

/** Runs for ever. `onMesh` gets each reply. */
export async function watchMesh(onMesh) {
  const rates = new Rates();
  let groups = [];

  // The lines run between the cards, wherever the browser has put those.
  const placeLinks = () => groups.forEach((group, i) => drawLinks(models.children[i], group));
  new ResizeObserver(placeLinks).observe(models);
  for (const change of ["toggle", "pointerover", "focusin"]) {
    models.addEventListener(change, placeLinks, { capture: true });
  }

  while (true) {
    await untilVisible();
    try {
      const mesh = await (await call("mesh", { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
      groups = groupsOf(mesh.models, rates.addTo(mesh.nodes, performance.now() / 1000));
      patch(models, groups.map(groupView));
      placeLinks();
      showProblem(null);
      onMesh(mesh);
    } catch (error) {
      if (error.status === 401) await untilKeyIsGiven();
      else showProblem(`${error.message} Trying again.`);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

function showProblem(...content) {
  connection.hidden = content[0] === null;
  models.classList.toggle("stale", !connection.hidden);
  patch(connection, content);
}

/** Waits after the dialog was dismissed. Each further try would be a line in the router's log. */
function untilKeyIsGiven() {
  return new Promise((resolve) => {
    const onclick = () => askForKey();
    showProblem("This server needs a key. ", h("button", { type: "button", onclick }, "Enter it"));
    document.addEventListener("close", resolve, { capture: true, once: true });
  });
}

async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
