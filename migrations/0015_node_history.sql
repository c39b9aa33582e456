-- What nodes were before each change, for a replay. It is read backwards from `nodes`, so the oldest
-- rows can go, and a node with no row has always been as it is.
CREATE TABLE node_history (
    bytes BIGINT PRIMARY KEY, -- of all the rows up to this one, which bounds what is kept
    at BIGINT NOT NULL,
    changes TEXT NOT NULL -- JSON, those of one commit
) WITHOUT ROWID;
