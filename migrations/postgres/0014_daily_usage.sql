-- When usage was last read. Null until the first reading, so what was held before that is on no day.
ALTER TABLE cluster ADD COLUMN usage_read_at BIGINT;

-- Each account's last reading, and what it held on each day. Retention leaves both alone.
CREATE TABLE usage_readings (
    account TEXT NOT NULL,
    figures TEXT NOT NULL,
    PRIMARY KEY (account)
);

CREATE TABLE daily_usage (
    day_account TEXT COLLATE "C" NOT NULL,
    held TEXT NOT NULL,
    PRIMARY KEY (day_account)
);
