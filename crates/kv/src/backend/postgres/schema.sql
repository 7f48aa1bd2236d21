-- Format 1 of the PostgreSQL store. Several servers may start at once, hence the lock.
SELECT pg_advisory_xact_lock(hashtext('metasrv_store'));
DO $$ BEGIN
    IF to_regclass('metasrv_store.election') IS NOT NULL THEN RETURN; END IF;
    IF to_regnamespace('metasrv_store') IS NULL THEN CREATE SCHEMA metasrv_store; END IF;
    -- Ids are random, so that a database which went back in time grants none twice.
    CREATE TABLE metasrv_store.lease (
        id bigint PRIMARY KEY DEFAULT uuid_hash_extended(gen_random_uuid(), 0),
        ttl interval NOT NULL,
        expires timestamptz NOT NULL
    );
    CREATE TABLE metasrv_store.election (
        format bigint PRIMARY KEY,
        term bigint NOT NULL DEFAULT 0,
        passed_term bigint NOT NULL DEFAULT 0,
        lease bigint REFERENCES metasrv_store.lease ON DELETE SET NULL,
        address text NOT NULL DEFAULT '',
        -- The last transaction of this term, and whether it was new when it last arrived.
        sequence bigint NOT NULL DEFAULT 0,
        is_new boolean NOT NULL DEFAULT false
    );
    INSERT INTO metasrv_store.election VALUES (1);
    -- A key is its head and its tail.
    CREATE TABLE metasrv_store.entry (head bytea NOT NULL, tail bytea NOT NULL, value bytea NOT NULL);
    CREATE UNIQUE INDEX entry_key ON metasrv_store.entry (head, sha256(tail));
    ALTER TABLE metasrv_store.entry REPLICA IDENTITY FULL;
END $$
