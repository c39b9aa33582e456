-- Set in a backup, and cleared once a resource manager has carried on from it.
ALTER TABLE cluster ADD COLUMN backed_up_at BIGINT;
-- The highest number of an application that retention has removed, so that none is used again.
ALTER TABLE cluster ADD COLUMN last_removed_app BIGINT NOT NULL DEFAULT 0;

ALTER TABLE nodes ADD COLUMN drain TEXT; -- JSON
ALTER TABLE nodes ADD COLUMN generation BIGINT NOT NULL DEFAULT 0;
ALTER TABLE notices ADD COLUMN reason TEXT NOT NULL DEFAULT 'preempted';
ALTER TABLE completions ADD COLUMN usage TEXT; -- JSON

ALTER TABLE apps ADD COLUMN finished_at BIGINT;
UPDATE apps SET finished_at = json_extract(details, '$.finished_at');
CREATE INDEX apps_to_remove ON apps (finished_at) WHERE settled = 1;

-- Applications that have left `apps`, whose other rows are still being deleted.
CREATE TABLE removals (
    app BIGINT PRIMARY KEY
) WITHOUT ROWID;
