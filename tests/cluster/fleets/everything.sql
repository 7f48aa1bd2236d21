\restrict key
SET client_encoding = 'UTF8';
SET lock_timeout = 0;
SET TIME ZONE 'Asia/Tokyo';
CREATE EXTENSION citext;
CREATE SCHEMA "Other";
CREATE TYPE mood AS ENUM ('ok');
CREATE TYPE pair AS (a int, b mood);
CREATE DOMAIN small AS int NOT NULL DEFAULT 1 CHECK (VALUE < 9);
ALTER TABLE t ADD note text DEFAULT 'a;b', ADD at timestamptz DEFAULT '2020-01-01', ADD twice int GENERATED ALWAYS AS (n * 2) STORED;
CREATE TABLE "Other"."Line" (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, serial serial, t int REFERENCES t DEFERRABLE, mail citext UNIQUE,
    size small, label text COLLATE "C" NOT NULL, p pair
) WITH (fillfactor = 70);
CREATE TABLE events (day date, kind mood) PARTITION BY RANGE (day);
CREATE TABLE events_old PARTITION OF events FOR VALUES FROM (MINVALUE) TO ('2020-01-01');
CREATE INDEX ON events (day);
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.note = 'seen;'; RETURN NEW; END $$;
CREATE FUNCTION total() RETURNS bigint LANGUAGE sql BEGIN ATOMIC SELECT 1; SELECT sum(n) FROM t; END;
CREATE TRIGGER stamp BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE VIEW large AS SELECT id, total() FROM t WHERE n > 1;
CREATE MATERIALIZED VIEW larger AS TABLE large;
ALTER TABLE events ENABLE ROW LEVEL SECURITY;
CREATE POLICY recent ON events USING (day > '2019-01-01');
GRANT SELECT ON large TO PUBLIC;
GRANT UPDATE (n) ON t TO pg_monitor;
REVOKE EXECUTE ON FUNCTION total FROM PUBLIC;
COMMENT ON COLUMN t.n IS E'it\'s';
CREATE TEMPORARY TABLE extra (id int, n int);
COPY extra FROM stdin;
1	40
\.
BEGIN ISOLATION LEVEL READ COMMITTED;
ALTER TYPE mood ADD VALUE 'sad';
SAVEPOINT s;
DELETE FROM t;
ROLLBACK TO s;
COMMIT;
UPDATE t SET n = t.n + extra.n FROM extra WHERE extra.id = t.id AND 'sad'::mood > 'ok';
SELECT pg_catalog.set_config('search_path', '"Other"', false);
CREATE INDEX CONCURRENTLY IF NOT EXISTS by_label ON "Line" (label);
CREATE INDEX CONCURRENTLY ON "Line" (size);
REINDEX INDEX CONCURRENTLY by_label;
DO $$ BEGIN INSERT INTO public.t (id, n) VALUES (7, 7); COMMIT; END $$;
VACUUM public.t;
CREATE TABLE last (at timestamptz DEFAULT '2020-01-01')
