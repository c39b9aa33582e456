-- Where an operator has labelled the node: those labels, and the node's own. `description` has the result.
ALTER TABLE nodes ADD COLUMN labels TEXT; -- JSON

-- Each application's events that a node's labels have changed.
CREATE TABLE node_updates (
    app BIGINT NOT NULL,
    event BIGINT NOT NULL,
    node BIGINT NOT NULL,
    PRIMARY KEY (app, event)
) WITHOUT ROWID;
