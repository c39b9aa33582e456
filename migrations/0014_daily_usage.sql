-- When usage was last read. Null until the first reading, so what was held before that is on no day.
ALTER TABLE cluster ADD COLUMN usage_read_at BIGINT;

-- Each account's last reading, and what it held on each day. Retention leaves both alone.
CREATE TABLE usage_readings (
    account TEXT PRIMARY KEY, -- the user, a space and the queue
    figures TEXT NOT NULL -- JSON
) WITHOUT ROWID;

CREATE TABLE daily_usage (
    day_account TEXT PRIMARY KEY, -- the date, a space and the account
    held TEXT NOT NULL -- JSON
) WITHOUT ROWID;
