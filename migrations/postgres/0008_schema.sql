-- The tables that SQLite has after the migration of this number, whose files explain them.
-- Each later migration has a file in both folders.

-- Who leads. Every release must be able to campaign before it migrates, so this never changes.
CREATE TABLE lease (
    id BIGINT PRIMARY KEY CHECK (id = 1),
    holder TEXT NOT NULL,
    url TEXT NOT NULL,
    expires_at TIMESTAMPTZ NOT NULL
);
INSERT INTO lease VALUES (1, '', '', '-infinity');

CREATE TABLE cluster (
    id BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    epoch_started_at BIGINT NOT NULL,
    signing_key TEXT NOT NULL,
    backed_up_at BIGINT,
    last_removed_app BIGINT NOT NULL DEFAULT 0,
    last_reserved_app BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (id)
);

CREATE TABLE tokens (
    id TEXT NOT NULL,
    role TEXT NOT NULL,
    user_name TEXT,
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    revoked_at BIGINT,
    may_act_for TEXT,
    PRIMARY KEY (id)
);

CREATE TABLE nodes (
    node BIGINT NOT NULL,
    state TEXT NOT NULL,
    removed BIGINT NOT NULL,
    identity TEXT NOT NULL,
    boot_id TEXT NOT NULL,
    description TEXT NOT NULL,
    labels TEXT,
    drain TEXT,
    generation BIGINT NOT NULL,
    PRIMARY KEY (node)
);

CREATE TABLE apps (
    app BIGINT NOT NULL,
    cluster_timestamp BIGINT NOT NULL,
    name TEXT NOT NULL,
    user_name TEXT NOT NULL,
    queue TEXT NOT NULL,
    kind TEXT,
    state TEXT NOT NULL,
    settled BIGINT NOT NULL,
    idempotency_key TEXT,
    details TEXT NOT NULL,
    finished_at BIGINT,
    PRIMARY KEY (app)
);
CREATE INDEX apps_to_recover ON apps (app) WHERE settled = 0;
CREATE INDEX apps_to_remove ON apps (finished_at, app) WHERE settled = 1;
CREATE UNIQUE INDEX apps_by_idempotency_key ON apps (user_name, idempotency_key)
    WHERE idempotency_key IS NOT NULL;

CREATE TABLE cursors (
    app BIGINT NOT NULL,
    acknowledged BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    progress DOUBLE PRECISION NOT NULL,
    delivered BIGINT NOT NULL,
    PRIMARY KEY (app)
);

CREATE TABLE checkpoints (
    app BIGINT NOT NULL,
    last_event BIGINT NOT NULL,
    last_container BIGINT NOT NULL,
    last_revision BIGINT NOT NULL,
    live_set TEXT NOT NULL,
    PRIMARY KEY (app)
);

CREATE TABLE requests (
    app BIGINT NOT NULL,
    last BIGINT NOT NULL,
    lines TEXT NOT NULL,
    PRIMARY KEY (app, last)
);

CREATE TABLE grants (
    app BIGINT NOT NULL,
    last BIGINT NOT NULL,
    lines TEXT NOT NULL,
    PRIMARY KEY (app, last)
);

CREATE TABLE completions (
    app BIGINT NOT NULL,
    last BIGINT NOT NULL,
    lines TEXT NOT NULL,
    PRIMARY KEY (app, last)
);

-- As on SQLite, a commit spends no time on compressing bundles.
ALTER TABLE requests ALTER COLUMN lines SET STORAGE EXTERNAL;
ALTER TABLE grants ALTER COLUMN lines SET STORAGE EXTERNAL;
ALTER TABLE completions ALTER COLUMN lines SET STORAGE EXTERNAL;

CREATE TABLE launches (
    app BIGINT NOT NULL,
    container BIGINT NOT NULL,
    spec TEXT NOT NULL,
    files TEXT,
    PRIMARY KEY (app, container)
);

CREATE TABLE file_lists (
    app BIGINT NOT NULL,
    digest TEXT NOT NULL,
    files TEXT NOT NULL,
    PRIMARY KEY (app, digest)
);

CREATE TABLE starts (
    app BIGINT NOT NULL,
    container BIGINT NOT NULL,
    event BIGINT NOT NULL,
    discovery TEXT,
    at BIGINT NOT NULL,
    PRIMARY KEY (app, container)
);

CREATE TABLE stops (
    app BIGINT NOT NULL,
    container BIGINT NOT NULL,
    reason TEXT NOT NULL,
    PRIMARY KEY (app, container)
);

CREATE TABLE gangs (
    app BIGINT NOT NULL,
    container BIGINT NOT NULL,
    members TEXT NOT NULL,
    PRIMARY KEY (app, container)
);

CREATE TABLE notices (
    app BIGINT NOT NULL,
    event BIGINT NOT NULL,
    container BIGINT NOT NULL,
    deadline BIGINT NOT NULL,
    detail TEXT NOT NULL,
    reason TEXT NOT NULL,
    PRIMARY KEY (app, event)
);

CREATE TABLE node_updates (
    app BIGINT NOT NULL,
    event BIGINT NOT NULL,
    node BIGINT NOT NULL,
    PRIMARY KEY (app, event)
);

CREATE TABLE removals (
    app BIGINT NOT NULL,
    PRIMARY KEY (app)
);

CREATE TABLE totals (
    account TEXT NOT NULL,
    figures TEXT NOT NULL,
    PRIMARY KEY (account)
);

CREATE TABLE events (
    last BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    at BIGINT NOT NULL,
    entries TEXT NOT NULL,
    PRIMARY KEY (last)
);

CREATE TABLE partitions (
    name TEXT NOT NULL,
    shared BIGINT NOT NULL,
    PRIMARY KEY (name)
);

CREATE TABLE audit (
    entry BIGINT NOT NULL,
    at BIGINT NOT NULL,
    user_name TEXT NOT NULL,
    action TEXT NOT NULL,
    target TEXT NOT NULL,
    detail TEXT NOT NULL,
    PRIMARY KEY (entry)
);
