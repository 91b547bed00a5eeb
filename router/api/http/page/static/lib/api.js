// Calls the router's public API. Paths are relative to the page, which may lie behind a prefix.

import { askForKey, currentKey } from "./key.js";

export class ApiError extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

export const urlOf = (path) => new URL(path, location.href).href;

/** Fetches a path, and returns the reply whatever its status. A 401 first asks for the key. */
export async function send(path, options = {}) {
  while (true) {
    const key = currentKey();
    // Not `authorization`, which a proxy's own login may need.
    const headers = { ...options.headers, ...(key && { "x-api-key": key }) };
    const reply = await fetch(urlOf(path), { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new ApiError("The router cannot be reached.");
    });
    if (reply.status !== 401) return reply;
    const hasNewKey = key !== currentKey() || (await askForKey({ refused: true }));
    if (!hasNewKey) return reply;
  }
}

/** Does the same, and throws the router's message unless the request succeeds. */
export async function call(path, options) {
  const reply = await send(path, options);
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null); // a proxy's own errors are not JSON
  const message = body?.error?.message ?? `The server answered ${reply.status} ${reply.statusText}`;
  throw new ApiError(message, reply.status);
}

/** Yields a reply's text as it comes. */
export async function* textOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    yield value;
  }
}
