// Streams one answer from /v1/chat/completions, and keeps what is known of it so far.

import { ApiError, call, textOf } from "../lib/api.js";

export const CHAT_PATH = "v1/chat/completions";

const REPORTS = {
  return_progress: true,
  stream_options: { include_usage: true, continuous_usage_stats: true }, // a stopped answer has usage too
};

export class Answer {
  text = "";
  reasoning = "";
  progress = null; // the latest prompt_progress
  usage = null;
  route = null; // {prefill, decode, predictedSeconds}
  ttftSeconds = null;
  latestSeconds = null; // from the request to the latest token
  ending = null; // a finish_reason, "stopped" or "error"
  error = null;

  constructor(request) {
    this.request = request;
  }

  get hasBegun() {
    return this.ttftSeconds !== null;
  }

  /** Tokens a second after the first, or null while there are too few. */
  get speed() {
    const seconds = this.latestSeconds - this.ttftSeconds;
    return seconds > 0 && this.usage?.completion_tokens > 1 ? (this.usage.completion_tokens - 1) / seconds : null;
  }

  /** Sends the request, and resolves when the answer has an `ending`. Aborting frees the nodes. */
  async receive(signal) {
    const began = performance.now();
    try {
      const reply = await call(CHAT_PATH, {
        method: "POST",
        headers: { "content-type": "application/json" },
        body: JSON.stringify({ ...this.request, ...REPORTS }),
        signal,
      });
      this.route = routeOf(reply.headers);
      for await (const chunk of chunksOf(reply)) this.#take(chunk, (performance.now() - began) / 1000);
      if (!this.ending) throw new ApiError("The stream ended before the answer did.");
    } catch (error) {
      this.ending = signal.aborted ? "stopped" : "error";
      if (signal.aborted) return;
      this.error = error instanceof ApiError ? error.message : "The connection to the router was lost.";
    }
  }

  #take(chunk, seconds) {
    if (chunk.error) throw new ApiError(chunk.error.message);
    this.usage = chunk.usage ?? this.usage;
    const [choice] = chunk.choices;
    if (chunk.prompt_progress) {
      this.progress = chunk.prompt_progress;
    } else if (choice) {
      this.ttftSeconds ??= seconds;
      this.latestSeconds = seconds;
      this.text += choice.delta.content ?? "";
      this.reasoning += choice.delta.reasoning ?? "";
      this.ending = choice.finish_reason;
    }
  }
}

function routeOf(headers) {
  const decode = headers.get("x-kvrelay-decode");
  return decode && {
    prefill: headers.get("x-kvrelay-prefill-chain")?.split(",") ?? [],
    decode,
    predictedSeconds: headers.get("x-kvrelay-predicted-ttft-ms") / 1000,
  };
}

/** Yields the JSON of each server-sent event. */
async function* chunksOf(reply) {
  let rest = "";
  for await (const text of textOf(reply)) {
    const lines = (rest + text).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}
