-- The highest number that has been handed out ahead of a submission, so that none is used twice.
ALTER TABLE cluster ADD COLUMN last_reserved_app BIGINT NOT NULL DEFAULT 0;

-- What the settled applications of one user have held in one queue. Retention leaves it alone.
CREATE TABLE totals (
    account TEXT PRIMARY KEY, -- the user, a space and the queue
    figures TEXT NOT NULL -- JSON
) WITHOUT ROWID;

-- The cluster's stream of events, with a row for each commit. Events are numbered from 1 without
-- a gap, and `last` is the row's highest. Those of containers only point into grants and completions.
CREATE TABLE events (
    last INTEGER PRIMARY KEY,
    epoch BIGINT NOT NULL,
    at BIGINT NOT NULL,
    entries TEXT NOT NULL -- JSON
);

-- Partitions that were declared through YARN's API, and not in the configuration file.
CREATE TABLE partitions (
    name TEXT PRIMARY KEY,
    shared BIGINT NOT NULL
) WITHOUT ROWID;
