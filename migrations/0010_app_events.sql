-- An application's events, other than grants, starts and completions. `body` names its kind, so a
-- new kind needs no migration. Recovery reads them by container, which is 0 where there is none.
CREATE TABLE app_events (
    app BIGINT NOT NULL,
    container BIGINT NOT NULL,
    event BIGINT NOT NULL,
    body TEXT NOT NULL, -- JSON
    PRIMARY KEY (app, container, event)
) WITHOUT ROWID;

INSERT INTO app_events
SELECT app, container, event,
    json_object('kind', 'preempting', 'reason', reason, 'deadline', deadline, 'detail', detail)
FROM notices;

INSERT INTO app_events
SELECT app, 0, event, json_object('kind', 'nodes_changed', 'nodes', json_array(node)) FROM node_updates;

DROP TABLE notices;
DROP TABLE node_updates;

-- Masters have yet to be told of a change to the node.
ALTER TABLE nodes ADD COLUMN is_news INTEGER NOT NULL DEFAULT 0;
