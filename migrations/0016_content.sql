-- Its packs have a folder of their own, so that no other cluster that is given the same store sweeps them away.
ALTER TABLE cluster ADD COLUMN store_folder BIGINT NOT NULL DEFAULT 0;

-- Users' files are in a store beside the database, in packs of chunks. These rows say where.
CREATE TABLE packs (
    id BIGINT NOT NULL,
    store TEXT NOT NULL, -- the ID that the store keeps of itself, since a standby may have another
    epoch BIGINT NOT NULL, -- its folder in the store
    user_name TEXT NOT NULL,
    bytes BIGINT NOT NULL, -- what it counts for in the quota; 0 once it is only waiting to be deleted
    chunks BIGINT NOT NULL,
    used_at BIGINT NOT NULL,
    is_lost BIGINT NOT NULL, -- a read has not found it, though it may yet be put back
    PRIMARY KEY (id)
) WITHOUT ROWID;
CREATE INDEX packs_by_user ON packs (user_name, id);

-- Each user has hashes of their own. Two uploads at once can put one chunk in two packs.
CREATE TABLE chunks (
    user_name TEXT NOT NULL,
    hash TEXT NOT NULL,
    pack BIGINT NOT NULL,
    start BIGINT NOT NULL, -- of its header
    bytes BIGINT NOT NULL,
    PRIMARY KEY (user_name, hash, pack)
) WITHOUT ROWID;
CREATE INDEX chunks_by_pack ON chunks (pack);

-- A pack stays while any application holds it.
CREATE TABLE holds (
    app BIGINT NOT NULL,
    pack BIGINT NOT NULL,
    PRIMARY KEY (app, pack)
) WITHOUT ROWID;
CREATE INDEX holds_by_pack ON holds (pack);

-- The sum over `packs`, which every upload needs.
CREATE TABLE stored_totals (
    store TEXT NOT NULL,
    user_name TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    PRIMARY KEY (store, user_name)
) WITHOUT ROWID;

CREATE TABLE results (
    app BIGINT NOT NULL,
    kind TEXT NOT NULL, -- outputs, logs, or job, whose container is 0
    container BIGINT NOT NULL,
    tree TEXT NOT NULL,
    task TEXT, -- of outputs, as REQUEST/NUMBER, by which the next attempt finds them
    outputs TEXT, -- JSON, as the API lists them
    PRIMARY KEY (app, container, kind)
) WITHOUT ROWID;
CREATE INDEX results_by_kind ON results (app, kind, container);
CREATE INDEX results_by_task ON results (app, task, container) WHERE task IS NOT NULL;

CREATE TABLE secrets (
    user_name TEXT NOT NULL,
    name TEXT NOT NULL,
    sealed TEXT NOT NULL, -- encrypted by a key that no database or backup has
    set_at BIGINT NOT NULL,
    PRIMARY KEY (user_name, name)
) WITHOUT ROWID;
