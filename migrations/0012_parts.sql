-- Any large value that an application's records repeat is stored once: a launch's list of files as
-- before, and now a request's launch spec and its long lists. `digest` is that of `content`.
ALTER TABLE file_lists RENAME TO parts;
ALTER TABLE parts RENAME COLUMN files TO content;
