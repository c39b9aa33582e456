-- Who changed what. Entries are numbered in the order of their commits.
CREATE TABLE audit (
    entry INTEGER PRIMARY KEY,
    at BIGINT NOT NULL,
    user_name TEXT NOT NULL,
    action TEXT NOT NULL,
    target TEXT NOT NULL,
    detail TEXT NOT NULL
);
