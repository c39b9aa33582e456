-- A YARN master acknowledges a whole reply by its next call. This is the last event in that reply,
-- so the same one can be sent again after a restart.
ALTER TABLE cursors ADD COLUMN delivered BIGINT NOT NULL DEFAULT 0;
