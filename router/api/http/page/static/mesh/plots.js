// Small plots of a model's last two minutes: TTFT, token gaps and throughput.

import { h, svg } from "../lib/dom.js";
import { duration, short, sum } from "../lib/format.js";

const WINDOW_SECONDS = 120;
const SPANS = [30, 60, WINDOW_SECONDS]; // a plot takes the shortest that holds its records
const HEADLINE_SECONDS = 3; // of the throughput that is given as a figure

export function plotsView(model) {
  const { timeline } = model;
  return h("div", { class: "plots", "data-key": "plots" },
    model.task === "generate" && [ttftPlot(model.first_tokens), gapPlot(timeline)],
    throughputPlot(timeline, ["embed", "score"].includes(model.task) ? "prompt_tokens" : "output_tokens"),
  );
}

function ttftPlot(firstTokens) {
  const latest = firstTokens.at(-1);
  return plot("TTFT", "prefill", duration, [
    { name: "predicted", mark: rings, points: pointsOf(firstTokens, "predicted_ttft_seconds") },
    { name: "real", mark: dots, points: pointsOf(firstTokens, "ttft_seconds") },
  ], latest && [duration(latest.ttft_seconds), `predicted ${duration(latest.predicted_ttft_seconds)}`]);
}

function gapPlot(timeline) {
  const seconds = timeline.filter((second) => second.mean_gap_seconds !== null);
  const latest = seconds.at(-1);
  return plot("Token gap", "decode", duration, [
    { name: "longest", mark: columns, points: pointsOf(seconds, "max_gap_seconds") },
    { name: "mean", mark: line, points: pointsOf(seconds, "mean_gap_seconds") },
  ], latest && [duration(latest.mean_gap_seconds), `longest ${duration(latest.max_gap_seconds)}`]);
}

function throughputPlot(timeline, field) {
  const counts = new Map(pointsOf(timeline, field));
  const span = spanOf([...counts]);
  const points = Array.from({ length: span }, (_, i) => [span - i, counts.get(span - i) ?? 0]);
  const rate = sum(points.slice(-HEADLINE_SECONDS).map(([, count]) => count)) / HEADLINE_SECONDS;
  const name = field === "output_tokens" ? "output" : "input";
  return plot("Throughput", "router", short, [{ name, mark: area, points }], [short(Math.round(rate)), "tokens/s"]);
}

/** Returns [age, value] pairs. */
const pointsOf = (records, field) => records.map((record) => [record.age_seconds, record[field]]);

const spanOf = (points) => SPANS.find((span) => points.every(([age]) => age <= span));

/** Draws the series in a box that is a unit wide for each second and 100 high, and is stretched to fit. */
function plot(title, colour, format, series, [figure, note] = ["–", "no requests yet"]) {
  const allPoints = series.flatMap(({ points }) => points);
  const span = spanOf(allPoints);
  const highest = Math.max(0, ...allPoints.map(([, value]) => value));
  const top = roundUp(highest);
  const place = ([age, value]) => [span - age, 100 - (100 * value) / top];
  return h("figure", { class: `plot card ${colour}` },
    h("figcaption", {},
      h("span", { class: "dim title" }, title),
      h("b", {}, figure),
      h("span", { class: "dim" }, ` ${note}`),
    ),
    h("div", { class: "frame" },
      h("span", { class: "scale dim" }, highest > 0 && format(top)),
      svg("svg", { viewBox: `0 0 ${span} 100`, preserveAspectRatio: "none", "aria-hidden": "true" },
        series.map(({ mark, points }) => svg("g", { class: mark.name }, mark(points.map(place)))),
      ),
    ),
    h("div", { class: "legend dim" },
      h("span", {}, `−${span} s`),
      series.toReversed().map(({ name, mark }) => h("span", { class: `sample ${mark.name}` }, name)),
    ),
  );
}

/** Returns the first of 1, 2, 5, 10 and so on, at any power of ten, that is not below the value. */
function roundUp(value) {
  if (!value) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

// Each mark turns [x, y] pairs into paths. mesh.css styles it by its name.

const path = (steps, attributes = {}) => svg("path", { d: steps.join(""), ...attributes });

function dots(points) {
  return path(points.map(([x, y]) => `M${x},${y}h0`)); // round caps, which stretching leaves round
}

function rings(points) {
  return [dots(points), dots(points)];
}

function columns(points) {
  return path(points.map(([x, y]) => `M${x - 0.5},100V${y}h1V100`));
}

function line(points) {
  const follows = (i) => points[i][0] - points[i - 1]?.[0] === 1;
  return path(points.map(([x, y], i) => `${follows(i) ? "L" : "M"}${x},${y}h0`));
}

function area(points) {
  return [path(["M0,100", ...points.map(([x, y]) => `L${x},${y}`), "V100"], { class: "fill" }), line(points)];
}
