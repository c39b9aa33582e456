// What the user has stored, against their quota, and the names of their secrets.

import { get } from "./api.js";
import { h } from "./dom.js";
import { moment, percent, size } from "./format.js";
import { appLink, bar, card, table, tile } from "./widgets.js";

/** A viewer is no user, and so has neither. @param {{role: string}} caller @returns {boolean} */
export const isFor = (caller) => caller.role !== "viewer";

/** @returns {Promise<any>} */
export async function load() {
  const [storage, secrets] = await Promise.all([get("storage"), get("secrets")]);
  return { storage, secrets: secrets.items };
}

/** @param {any} data @returns {any} */
export function view({ storage: { user, bytes, quota_bytes: quota, retention, apps }, secrets }) {
  const used = `${size(bytes)} of ${size(quota)}`;
  const appColumns = [
    ["Application", (it) => [appLink(it.id, it.name), h("div.quiet.id", it.id)], "text"],
    ["Part of all that is stored", (it) => bar([[percent(it.bytes, bytes), "cpu"]], `${size(it.bytes)} of ${size(bytes)}`), "wide"],
    ["Keeps", (it) => size(it.bytes), "number"],
  ];
  const unreadable = h("div.error", "This resource manager lacks the key that encrypted it");
  const secretColumns = [
    ["Name", (it) => [h("code", it.name), !it.is_readable && unreadable], "text"],
    ["Set", (it) => moment(it.set_at), "nowrap"],
  ];
  const hint = (text, command) => h("span.quiet", text, h("code.command", command));
  return [
    h("div.heading", h("h1", "Storage"), h("span.quiet", `The files, results, logs and secrets of ${user}`)),
    h(
      "div.tiles",
      tile("Quota used", `${Math.round(percent(bytes, quota))}%`, h("span.meter", bar([[percent(bytes, quota), "cpu"]], used), h("span.quiet", used))),
      tile("Kept for", retention.replace(/\d+/g, "$& "), h("span.quiet", "after each application ends")),
    ),
    card(
      "Applications that keep most",
      hint("Make room with ", "creel storage remove APP"),
      table(appColumns, apps, "No application keeps anything."),
      apps.length > 1 && h("p.quiet", "A file that several keep counts for each, and only once against the quota."),
    ),
    card("Secrets", hint("Values are never shown. Set one with ", "creel secret set NAME"), table(secretColumns, secrets, "There are no secrets.")),
  ];
}
