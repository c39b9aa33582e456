// The tree of queues, with what each holds against its guarantee and its maximum.

import { get, getAll } from "./api.js";
import { h } from "./dom.js";
import { amount, count, mainResources, nameOf, percent } from "./format.js";
import { after, badge, chooser, pager, partitionChooser, queueLink, searchBox, table, warnings } from "./widgets.js";

/** @typedef {import("./widgets.js").Route} Route */

const PAGE = 100;

/** @returns {Promise<any>} */
export async function load() {
  const [cluster, queues] = await Promise.all([get("cluster"), getAll("queues")]);
  // A space sorts before anything in a name, which keeps each queue's children just after it.
  const key = (queue) => queue.path.replaceAll(".", " ");
  return { cluster, queues: queues.sort((a, b) => (key(a) < key(b) ? -1 : 1)) };
}

/** @param {any} data @param {Route} route @returns {any} */
export function view({ cluster, queues }, route) {
  const partition = Object.keys(cluster.partitions).find((it) => it === route.params.partition);
  const capacity = partition ? cluster.partitions[partition] : cluster.capacity;
  const resources = mainResources(capacity);
  const resource = resources.find((it) => it === route.params.resource) ?? resources[0];
  const sought = route.params.search?.trim().toLowerCase() ?? "";
  const found = (partition ? within(partition, queues) : queues).filter((queue) => queue.path.toLowerCase().includes(sought));
  const first = Number(after(route)) || 0;
  const figure = (field) => (queue) => (queue[field][resource] ? amount(resource, queue[field][resource]) : "–");
  const columns = [
    ["Queue", (queue) => name(queue, sought), "nowrap"],
    [`${nameOf(resource)}, out of the ${partition ? "partition" : "cluster"}'s`, (queue) => gauge(queue, resource, capacity[resource]), "wide"],
    ["Held", figure("allocated"), "number"],
    ["Guaranteed", figure("guaranteed"), "number"],
    ["Maximum", figure("max"), "number"],
    ["Fair share", figure("fair_share"), "number"],
    ["Waiting", figure("pending"), "number"],
    ["Weight", (queue) => count(queue.weight), "number"],
    ...(queues.some((queue) => queue.past_share != null) ? [["Past share", pastShare, "number"]] : []),
    ["Applications", (queue) => count(queue.active_apps) + (queue.queued_apps ? ` (${count(queue.queued_apps)} queued)` : ""), "number"],
  ];
  const marks = [["cpu", "held within its guarantee"], ["borrowed", "held beyond it"], ["mark", "guarantee"], ["beyond", "past its maximum"]];
  const details = new Set(queues.flatMap((queue) => queue.warnings.map((it) => it.detail)));
  return [
    h("div.heading", h("h1", "Queues"), searchBox(route, "Find queues"), partitionChooser(route, cluster), chooser(route, "resource", "Resource", resources.map((it) => [it, nameOf(it)]))),
    warnings([...details].slice(0, 10).map((detail) => ({ detail }))),
    h(
      "div.card",
      h("div.legend", marks.map(([kind, text]) => h("span", h("i", { class: kind }), text))),
      table(columns, found.slice(first, first + PAGE), "No queue matches."),
      pager(route, first + PAGE < found.length ? String(first + PAGE) : null),
    ),
  ];
}

/** @param {any} queue @returns {string} */
const pastShare = ({ past_share: share }) => (share == null ? "–" : `${(100 * share).toFixed(1)}%`);

/** The queues that may use it, with their figures there. @param {string} partition @param {any[]} queues @returns {any[]} */
function within(partition, queues) {
  return queues.flatMap((queue) => queue.partitions.filter((it) => it.partition === partition).map((it) => ({ ...queue, ...it })));
}

/** A search hides the parents, so it shows whole paths. @param {any} queue @param {string} sought @returns {any} */
function name(queue, sought) {
  const parts = sought ? [queue.path] : queue.path.split(".");
  const props = { class: parts.length > 1 ? "child" : "", style: `margin-left:${Math.max(0, parts.length - 2) * 1.25}rem` };
  return h("span.branch", props, queueLink(queue.path, parts.at(-1)), queue.state !== "running" && [" ", badge(queue.state)]);
}

/** @param {any} queue @param {string} resource @param {number} all @returns {import("./dom.js").Description} */
function gauge(queue, resource, all) {
  const values = [queue.allocated, queue.guaranteed, queue.max].map((it) => it[resource] ?? 0);
  const [held, guaranteed, max] = values.map((value) => percent(value, all));
  const [heldText, guaranteedText, maxText] = values.map((value) => amount(resource, value));
  const label = `${heldText} held, ${guaranteedText} guaranteed, ${maxText} at most`;
  const part = (kind, from, to) => h("span", { class: kind, style: `left:${from}%;width:${Math.max(0, to - from)}%` });
  return h(
    "span.gauge",
    { role: "img", "aria-label": label, title: label },
    part("beyond", max, 100),
    part("cpu", 0, Math.min(held, guaranteed)),
    part("borrowed", guaranteed, held),
    guaranteed > 0 && h("span.mark", { style: `left:${guaranteed}%` }),
  );
}
