// What each user or queue has held on each day.

import { getAll } from "./api.js";
import { DAY_MS, ceiling, lineChart } from "./chart.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { card, chooser, table } from "./widgets.js";

/** @typedef {import("./widgets.js").Route} Route */

const SPANS = [["30", "30 days"], ["14", "14 days"], ["90", "90 days"], ["365", "A year"]];
/** Each one's title, and the seconds that make one of its hours. */
const UNITS = new Map([["cpu", ["CPU-hours", 3600]], ["memory", ["GiB-hours", 3600 * 1024]], ["gpu", ["GPU-hours", 3600]]]);
/** The classes that colour the lines of those who have held most. */
const KINDS = ["cpu", "memory", "gpu", "waiting"];
const MOST_ROWS = 100;

/** @param {number} time @returns {string} */
const dateOf = (time) => new Date(time).toISOString().slice(0, 10);

/** @param {Route} route @returns {Promise<any>} */
export async function load({ params }) {
  const [days] = SPANS.find(([it]) => it === params.days) ?? SPANS[0];
  const today = Date.parse(dateOf(Date.now()));
  const times = Array.from({ length: Number(days) }, (_, at) => today - (days - 1 - at) * DAY_MS);
  return { times, items: await getAll("usage/daily", { from: dateOf(times[0]), to: dateOf(today) }) };
}

/** @param {any} data @param {Route} route @returns {any} */
export function view({ times, items }, route) {
  const by = route.params.by === "queue" ? "queue" : "user";
  const resource = UNITS.has(route.params.resource) ? route.params.resource : "cpu";
  const hours = (own, it) => own.reduce((sum, item) => sum + (item.resource_seconds[it] ?? 0), 0) / UNITS.get(it)[1];
  const groups = [...Map.groupBy(items, (item) => item[by])].map(([name, own]) => ({ name, own, total: hours(own, resource) }));
  groups.sort((a, b) => b.total - a.total);
  const line = (name, kind, own) => {
    const days = Map.groupBy(own, (item) => item.day);
    return { name, kind, values: times.map((time) => hours(days.get(dateOf(time)) ?? [], resource)) };
  };
  const series = [line("All", "offered", items), ...groups.slice(0, KINDS.length).map(({ name, own }, at) => line(name, KINDS[at], own))];
  const chart = { label: UNITS.get(resource)[0], times, step: DAY_MS, top: ceiling(Math.max(...series[0].values)), show: count, series };
  const columns = [
    [by === "user" ? "User" : "Queue", ({ name }) => name, "text"],
    ...[...UNITS].map(([it, [title]]) => [title, ({ own }) => count(hours(own, it)), "number"]),
  ];
  return [
    h(
      "div.heading",
      h("h1", "Usage"),
      chooser(route, "by", "Add up by", [["user", "By user"], ["queue", "By queue"]]),
      chooser(route, "resource", "Resource", [...UNITS].map(([it, [title]]) => [it, title])),
      chooser(route, "days", "Time span", SPANS),
    ),
    card("Each day, in UTC", h("span.quiet", "The legend has today's figures"), h("div.charts", lineChart(chart))),
    card("Those who have held most", null, table(columns, groups.slice(0, MOST_ROWS), "Nothing was held on these days.")),
  ];
}
