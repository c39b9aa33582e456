-- Times are milliseconds since 1970. Columns of type TEXT whose comment says JSON hold one of the
-- stored types in rm/src/store/documents.rs.

-- One row.
CREATE TABLE cluster (
    id BIGINT PRIMARY KEY CHECK (id = 1),
    -- Rises whenever a resource manager starts from this database. It is in every container ID.
    epoch BIGINT NOT NULL,
    -- Rises with the epoch. It is in every application ID.
    epoch_started_at BIGINT NOT NULL,
    -- Signs every token.
    signing_key TEXT NOT NULL
);

-- A token's secret is not stored: it is an HMAC of the ID.
CREATE TABLE tokens (
    id TEXT PRIMARY KEY,
    role TEXT NOT NULL,
    user_name TEXT,
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    revoked_at BIGINT
);

CREATE TABLE nodes (
    node BIGINT PRIMARY KEY,
    state TEXT NOT NULL,
    removed BIGINT NOT NULL,
    identity TEXT NOT NULL,
    boot_id TEXT NOT NULL,
    description TEXT NOT NULL -- JSON
) WITHOUT ROWID;

CREATE TABLE apps (
    app BIGINT PRIMARY KEY,
    cluster_timestamp BIGINT NOT NULL,
    name TEXT NOT NULL,
    user_name TEXT NOT NULL,
    queue TEXT NOT NULL,
    kind TEXT,
    state TEXT NOT NULL,
    settled BIGINT NOT NULL,
    idempotency_key TEXT,
    details TEXT NOT NULL -- JSON
) WITHOUT ROWID;
CREATE INDEX apps_to_recover ON apps (app) WHERE settled = 0;
CREATE UNIQUE INDEX apps_by_idempotency_key ON apps (user_name, idempotency_key)
    WHERE idempotency_key IS NOT NULL;

-- Apart from apps, so that the row which every allocate call rewrites is small.
CREATE TABLE cursors (
    app BIGINT PRIMARY KEY,
    acknowledged BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    progress DOUBLE PRECISION NOT NULL
) WITHOUT ROWID;

-- The keys of an application's live set, and its counters. Recovery reads those rows and the
-- ones after them, however long the history.
CREATE TABLE checkpoints (
    app BIGINT PRIMARY KEY,
    last_event BIGINT NOT NULL,
    last_container BIGINT NOT NULL,
    last_revision BIGINT NOT NULL,
    live_set TEXT NOT NULL -- JSON
);

-- The tables below are only appended to. Each is clustered by application and has no other
-- index, so a commit dirties about one page a table for each application in it.

CREATE TABLE requests (
    app BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    request BIGINT NOT NULL,
    request_id TEXT NOT NULL,
    total BIGINT NOT NULL,
    cancelled BIGINT NOT NULL,
    waiting_since BIGINT,
    definition TEXT, -- JSON, or NULL where this revision leaves it as it was
    PRIMARY KEY (app, revision)
) WITHOUT ROWID;

CREATE TABLE grants (
    app BIGINT NOT NULL,
    container BIGINT NOT NULL,
    attempt BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    event BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    request_index BIGINT NOT NULL,
    node BIGINT NOT NULL,
    locality TEXT NOT NULL,
    assignment TEXT, -- JSON
    at BIGINT NOT NULL,
    PRIMARY KEY (app, container)
) WITHOUT ROWID;

-- Only for a spec sent after the grant. An ask's own spec is in its definition.
CREATE TABLE launches (
    app BIGINT NOT NULL,
    container BIGINT NOT NULL,
    spec TEXT NOT NULL, -- JSON, without the inline content of its files
    files TEXT, -- the digest in file_lists, if it has files
    PRIMARY KEY (app, container)
) WITHOUT ROWID;

-- A job sends the same files with every launch, so each distinct list is stored once.
CREATE TABLE file_lists (
    app BIGINT NOT NULL,
    digest TEXT NOT NULL,
    files TEXT NOT NULL, -- JSON
    PRIMARY KEY (app, digest)
);

CREATE TABLE starts (
    app BIGINT NOT NULL,
    container BIGINT NOT NULL,
    event BIGINT NOT NULL,
    discovery TEXT, -- JSON
    at BIGINT NOT NULL,
    PRIMARY KEY (app, container)
) WITHOUT ROWID;

CREATE TABLE stops (
    app BIGINT NOT NULL,
    container BIGINT NOT NULL,
    reason TEXT NOT NULL,
    PRIMARY KEY (app, container)
) WITHOUT ROWID;

-- Keyed by event, because containers end in any order. A container's completion is found by
-- reading on from its grant's event.
CREATE TABLE completions (
    app BIGINT NOT NULL,
    event BIGINT NOT NULL,
    container BIGINT NOT NULL,
    reason TEXT NOT NULL,
    exit_code BIGINT,
    diagnostics TEXT,
    at BIGINT NOT NULL,
    PRIMARY KEY (app, event)
) WITHOUT ROWID;
