// The conversation: sends each question with the history, and shows what comes of it.

import { byId, h, patch } from "../lib/dom.js";
import { answerView } from "./answer.js";
import { attachmentView } from "./attachments.js";
import { Composer } from "./composer.js";
import { userMessage } from "./prompt.js";
import { Answer } from "./stream.js";

const REDRAW_MS = 60;
const FOLLOW_PIXELS = 60; // the transcript follows an answer while it is this close to its end

const transcript = byId("transcript");
const picker = byId("model");
const options = byId("options");

export function startChat() {
  let history = [];
  let running = null; // the AbortController of the answer that is under way
  const composer = new Composer({ onSend: ask, onStop: () => running?.abort() });

  async function ask(draft) {
    const asked = [...history, userMessage(draft)];
    const answer = new Answer(requestOf(asked));
    const shown = h("article", { class: "answer", "aria-busy": "true" });
    const turn = h("div", { class: "turn" }, questionView(draft), shown);
    transcript.append(turn);
    transcript.scrollTop = transcript.scrollHeight;

    const redraw = () => followingTheEnd(() => patch(shown, answerView(answer)));
    const timer = setInterval(redraw, REDRAW_MS);
    running = new AbortController();
    await answer.receive(running.signal);
    clearInterval(timer);

    if (!turn.isConnected) return; // a new chat has begun
    if (answer.hasBegun) {
      history = [...asked, { role: "assistant", content: answer.text }];
      shown.removeAttribute("aria-busy");
      redraw();
    } else {
      // Kept in the history, a file that is too long would fail every later question too.
      turn.remove();
      composer.restore(draft, answer.error);
    }
  }

  byId("new-chat").addEventListener("click", () => {
    running?.abort();
    history = [];
    transcript.replaceChildren();
    composer.focus();
  });
  byId("toggle-options").addEventListener("click", ({ currentTarget: button }) => {
    options.hidden = !options.hidden;
    button.setAttribute("aria-expanded", !options.hidden);
  });
  return { offerModels };
}

/** Lists the models that generate, and their adapters. The choice stays while its model does. */
function offerModels(models) {
  const able = models.filter((model) => model.task === "generate" && model.state !== "draining");
  const names = new Set(able.flatMap((model) => [model.name, ...Object.keys(model.adapters)]));
  const choices = [...names].map((name) => h("option", { value: name, "data-key": name }, name));
  patch(picker, names.size ? choices : h("option", { value: "" }, "No model here can chat"));
}

function requestOf(messages) {
  const { system, temperature, max_tokens: maxTokens } = options.elements;
  return {
    ...(picker.value && { model: picker.value }),
    messages: system.value ? [{ role: "system", content: system.value }, ...messages] : messages,
    ...(temperature.value && { temperature: temperature.valueAsNumber }),
    ...(maxTokens.value && { max_tokens: maxTokens.valueAsNumber }),
    stream: true,
  };
}

function questionView({ question, attachments }) {
  return h("div", { class: "question" },
    h("ul", { class: "attachments" }, attachments.map((each) => attachmentView(each))),
    question && h("p", { dir: "auto" }, question),
  );
}

function followingTheEnd(change) {
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < FOLLOW_PIXELS;
  const height = transcript.scrollHeight;
  change();
  if (isAtEnd && transcript.scrollHeight !== height) transcript.scrollTop = transcript.scrollHeight;
}
