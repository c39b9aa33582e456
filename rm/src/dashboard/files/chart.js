// A line chart over time.

import { h } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [600, 170, 48, 10, 10, 22];
export const DAY_MS = 86_400_000;

/** A round number that is at least `most`, and whose half is whole. @param {number} most @returns {number} */
export function ceiling(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most, 1)));
  return [2, 4, 6, 8, 10].map((factor) => factor * power).find((it) => it >= most);
}

/**
 * @param {object} chart
 * @param {string} chart.label
 * @param {number[]} chart.times In milliseconds, ascending.
 * @param {number} chart.step The usual time between them. The lines break at a longer one.
 * @param {number} chart.top The value at the top of the axis.
 * @param {(value: number) => string} chart.show
 * @param {{name: string, kind: string, values: number[]}[]} chart.series
 * @returns {import("./dom.js").Description}
 */
export function lineChart({ label, times, step, top, show, series }) {
  const end = times.at(-1) ?? Date.now();
  const start = Math.min(times[0] ?? end, end - 10 * step);
  const x = (time) => (LEFT + ((time - start) / (end - start)) * (WIDTH - LEFT - RIGHT)).toFixed(1);
  const y = (value) => (HEIGHT - BOTTOM - (value / top) * (HEIGHT - TOP - BOTTOM)).toFixed(1);
  const levels = [0, top / 2, top].map((value) => [
    h("line.grid", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
    h("text", { x: LEFT - 6, y: y(value), dy: 4, "text-anchor": "end" }, show(value)),
  ]);
  const clock = end - start > DAY_MS ? { weekday: "short", hour: "numeric" } : { timeStyle: end - start > 900_000 ? "short" : "medium" };
  const style = step >= DAY_MS ? { month: "short", day: "numeric", timeZone: "UTC" } : clock;
  const ticks = ["start", "middle", "end"].map((anchor, at) => {
    const time = start + ((end - start) * at) / 2;
    return h("text", { x: x(time), y: HEIGHT - 5, "text-anchor": anchor }, new Date(time).toLocaleString(undefined, style));
  });
  const lines = series.map(({ kind, values }) => {
    const points = times.map((time, at) => `${time - times[at - 1] <= 3 * step ? "L" : "M"}${x(time)} ${y(values[at])}h0`);
    return h("path.line", { class: kind, d: points.join("") });
  });
  const legend = series.map(({ name, kind, values }) => h("span", h("i", { class: kind }), `${name} ${show(values.at(-1) ?? 0)}`));
  return h(
    "figure.chart",
    h("figcaption.legend", h("b", label), legend),
    h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label }, levels, ticks, lines),
  );
}
