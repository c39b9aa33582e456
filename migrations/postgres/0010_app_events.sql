-- An application's events, other than grants, starts and completions. `body` names its kind, so a
-- new kind needs no migration. Recovery reads them by container, which is 0 where there is none.
CREATE TABLE app_events (
    app BIGINT NOT NULL,
    container BIGINT NOT NULL,
    event BIGINT NOT NULL,
    body TEXT NOT NULL, -- JSON
    PRIMARY KEY (app, container, event)
);

INSERT INTO app_events
SELECT app, container, event,
    json_build_object('kind', 'preempting', 'reason', reason, 'deadline', deadline, 'detail', detail)::text
FROM notices;

INSERT INTO app_events
SELECT app, 0, event, json_build_object('kind', 'nodes_changed', 'nodes', json_build_array(node))::text FROM node_updates;

DROP TABLE notices;
DROP TABLE node_updates;

-- Masters have yet to be told of a change to the node.
ALTER TABLE nodes ADD COLUMN is_news BIGINT NOT NULL DEFAULT 0;
