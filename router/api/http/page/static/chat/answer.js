// Shows an answer: the prompt's progress, then its reasoning and text, then its figures.

import { copyButton } from "../lib/copy.js";
import { h } from "../lib/dom.js";
import { counted, duration, whole } from "../lib/format.js";
import { routeView } from "../mesh/routes.js";
import { curlOf } from "./curl.js";
import { markdown } from "./markdown.js";

const ENDINGS = { stopped: "Stopped.", length: "It reached the limit of tokens." };

const tokens = (number) => counted(number, "token");

export function answerView(answer) {
  if (!answer.hasBegun) return progressView(answer);
  const { reasoning, text, ending, error } = answer;
  return [
    reasoning && h("details", { class: "reasoning", open: true, "data-key": "reasoning" },
      h("summary", {}, "Reasoning"),
      h("div", { class: "prose" }, markdown(reasoning)),
    ),
    h("div", { class: "prose text", dir: "auto", "data-key": "text" }, markdown(text)),
    error && h("p", { class: "notice bad" }, error),
    ENDINGS[ending] && h("p", { class: "dim" }, ENDINGS[ending]),
    ending && footerView(answer),
  ];
}

function progressView({ progress, route }) {
  if (!progress) return h("p", { class: "dim" }, "Waiting for the mesh…");
  const { total, cache, processed, remaining_ms: remainingMs } = progress;
  const cached = cache ? ` (${whole(cache)} cached)` : "";
  return h("div", { class: "progress" },
    h("div", { class: "figures" },
      h("span", {}, `${whole(processed)} of ${tokens(total)}${cached}`),
      h("b", {}, remainingMs ? `${duration(remainingMs / 1000)} left` : "Almost done"),
    ),
    h("progress", { max: total, value: processed, "aria-label": "The prompt's progress" }),
    route && routeView(route.prefill, route.decode),
  );
}

function footerView(answer) {
  const { route, usage, speed } = answer;
  const figure = (name, value, note) => h("div", {}, h("dt", {}, name), h("dd", {}, h("b", {}, value), " ", note));
  return h("footer", {},
    h("dl", {},
      figure("TTFT", duration(answer.ttftSeconds), route && `predicted ${duration(route.predictedSeconds)}`),
      usage && figure("Cached", whole(usage.prompt_tokens_details.cached_tokens), `of ${tokens(usage.prompt_tokens)}`),
      speed && figure("Speed", `${speed.toFixed(speed < 10 ? 1 : 0)} tok/s`, `for ${tokens(usage.completion_tokens)}`),
    ),
    h("div", { class: "last-line" },
      route && routeView(route.prefill, route.decode),
      h("span", { class: "buttons" },
        copyButton("Copy", () => answer.text),
        copyButton("Copy as curl", () => curlOf(answer.request)),
      ),
    ),
  );
}
