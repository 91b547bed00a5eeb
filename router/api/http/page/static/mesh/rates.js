// Turns the nodes' counters into rates over the last few seconds.

const WINDOW_SECONDS = 3.5; // a status can be half a second old, which would shake a shorter one

export const nodeKey = (role, address) => `${role} ${address}`;

export class Rates {
  #samples = [];

  /** Returns the nodes, each with its `key`, its `busy` share and its `kvBytesPerSecond`. */
  addTo(nodes, now) {
    const byKey = new Map(nodes.map((node) => [nodeKey(node.role, node.address), node]));
    this.#samples = this.#samples.filter((sample) => now - sample.at < WINDOW_SECONDS);
    this.#samples.push({ at: now, byKey });
    const [oldest] = this.#samples;

    return [...byKey].map(([key, node]) => {
      const before = oldest.byKey.get(key);
      const isComparable = before && before !== node && before.state !== "down";
      // A counter falls when its node restarts.
      const rate = (name) => (isComparable ? Math.max(node[name] - before[name], 0) / (now - oldest.at) : 0);
      return { ...node, key, busy: Math.min(rate("busy_seconds"), 1), kvBytesPerSecond: rate("kv_bytes") };
    });
  }
}
