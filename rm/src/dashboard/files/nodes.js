// The list of nodes, by name.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, nameOf } from "./format.js";
import { after, badge, chooser, meter, nodeLink, pager, searchBox, table } from "./widgets.js";

/** @typedef {import("./widgets.js").Route} Route */

const PAGE = 50;
const STATES = ["running", "unhealthy", "draining", "drained", "lost"];

/** @param {Route} route @returns {Promise<any>} */
export function load(route) {
  const { search, state } = route.params;
  return get("nodes", { search, state, limit: PAGE, after: after(route) });
}

/** @param {any} page @param {Route} route @returns {any} */
export function view(page, route) {
  const resources = ["cpu", "memory", ...(page.items.some((node) => node.capacity.gpu) ? ["gpu"] : [])];
  const columns = [
    ["Node", (node) => nodeLink(node.name), "text"],
    ["State", (node) => h("span", { title: node.health_problem }, badge(node.state))],
    ["Rack", (node) => node.rack],
    ["Partition", (node) => node.partition],
    ...resources.map((it) => [nameOf(it), (node) => (node.capacity[it] ? meter(it, node.allocated, node.capacity) : "–")]),
    ["Containers", (node) => count(node.live_containers), "number"],
  ];
  const states = [["", "Any state"], ...STATES.map((it) => [it, it])];
  return [
    h("div.heading", h("h1", "Nodes"), searchBox(route, "Find by name or rack"), chooser(route, "state", "State", states)),
    h("div.card", table(columns, page.items, "There are no such nodes."), pager(route, page.next)),
  ];
}
