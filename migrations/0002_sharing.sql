-- For a gateway's token: the users and groups that it may act for.
ALTER TABLE tokens ADD COLUMN may_act_for TEXT; -- JSON

-- Where each member of a gang is. The members are the containers numbered on from this one.
CREATE TABLE gangs (
    app BIGINT NOT NULL,
    container BIGINT NOT NULL,
    members TEXT NOT NULL, -- JSON
    PRIMARY KEY (app, container)
) WITHOUT ROWID;

-- Notices of preemption. A container that was spared can have another, so the key is the event.
CREATE TABLE notices (
    app BIGINT NOT NULL,
    event BIGINT NOT NULL,
    container BIGINT NOT NULL,
    deadline BIGINT NOT NULL,
    detail TEXT NOT NULL,
    PRIMARY KEY (app, event)
) WITHOUT ROWID;
