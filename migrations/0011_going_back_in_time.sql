-- Counts the scheduler's commits on PostgreSQL, where a resource manager that finds fewer than it
-- has seen knows that the database has been taken back in time.
ALTER TABLE cluster ADD COLUMN commits BIGINT NOT NULL DEFAULT 0;

-- After a start that is long after the last event, as with a wrong clock, nothing is removed for
-- its age until this time.
ALTER TABLE cluster ADD COLUMN ageing_resumes_at BIGINT NOT NULL DEFAULT 0;
