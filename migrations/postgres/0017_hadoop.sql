-- The Hadoop tokens that came with applications, until each is cancelled.
CREATE TABLE renewals (
    id TEXT NOT NULL, -- a digest of the token, which several applications may share
    app TEXT NOT NULL,
    token TEXT NOT NULL,
    cancels BIGINT NOT NULL, -- whether the application wants it cancelled at its end
    renew_at BIGINT NOT NULL,
    PRIMARY KEY (id, app)
);

-- Resource managers that speak YARN's RPC, since Hadoop's clients must be told of every standby.
CREATE TABLE yarn_managers (
    url TEXT NOT NULL,
    port BIGINT NOT NULL,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (url)
);
