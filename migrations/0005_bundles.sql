-- A row costs several times what the decision behind it does, so the busiest tables have a row
-- for each application and commit: a bundle. `lines` has a JSON array for each record, whose first
-- item is its key. Keys ascend, and `last` is the highest. rm/src/store/lines.rs has the items.
--
-- Rows lie in the order of their commits, so a commit writes its own pages and few others.

-- Keyed by revision.
ALTER TABLE requests RENAME TO unbundled;
CREATE TABLE requests (app BIGINT NOT NULL, last BIGINT NOT NULL, lines TEXT NOT NULL);
CREATE UNIQUE INDEX requests_by_key ON requests (app, last);
INSERT INTO requests
SELECT app, max(revision), group_concat(
    json_array(revision, request, request_id, total, cancelled, waiting_since, json(definition)),
    char(10) ORDER BY revision
) FROM unbundled GROUP BY app, revision / 16;
DROP TABLE unbundled;

-- Keyed by container.
ALTER TABLE grants RENAME TO unbundled;
CREATE TABLE grants (app BIGINT NOT NULL, last BIGINT NOT NULL, lines TEXT NOT NULL);
CREATE UNIQUE INDEX grants_by_key ON grants (app, last);
INSERT INTO grants
SELECT app, max(container), group_concat(
    json_array(container, attempt, epoch, event, revision, request_index, node, locality, json(assignment), at),
    char(10) ORDER BY container
) FROM unbundled GROUP BY app, container / 64;
DROP TABLE unbundled;

-- Keyed by event, because containers end in any order.
ALTER TABLE completions RENAME TO unbundled;
CREATE TABLE completions (app BIGINT NOT NULL, last BIGINT NOT NULL, lines TEXT NOT NULL);
CREATE UNIQUE INDEX completions_by_key ON completions (app, last);
INSERT INTO completions
SELECT app, max(event), group_concat(
    json_array(event, container, reason, exit_code, diagnostics, at, json(usage)),
    char(10) ORDER BY event
) FROM unbundled GROUP BY app, event / 64;
DROP TABLE unbundled;
