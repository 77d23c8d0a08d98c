-- Format 2: what lets proxies of two releases share a cluster.

ALTER TABLE keyway.identity
    -- A proxy that knows only earlier formats than this must stay away.
    ADD oldest_format integer NOT NULL DEFAULT 2,
    ADD routines_version integer NOT NULL DEFAULT 0;
