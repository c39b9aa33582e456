-- How long each user's last few tasks ran, from which the scheduler guesses how long their next will.
-- A guess reads them all, so they are one document. Retention leaves it alone.
CREATE TABLE past_runs (
    user_name TEXT NOT NULL,
    runs TEXT NOT NULL,
    PRIMARY KEY (user_name)
);
