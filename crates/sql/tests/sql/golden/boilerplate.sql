\restrict k3y

SET statement_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET default_tablespace = '';
SET work_mem TO '1GB';
SET TIME ZONE 'Europe/Oslo';
BEGIN;

CREATE SCHEMA app AUTHORIZATION someone;
CREATE TYPE app.state AS ENUM ('new');
ALTER TYPE app.state OWNER TO someone;

CREATE FUNCTION app.touch() RETURNS trigger LANGUAGE plpgsql AS $body$
BEGIN NEW.note := 'it; $$'; RETURN NEW; END;
$body$;
ALTER FUNCTION app.touch() OWNER TO someone;
CREATE OR REPLACE FUNCTION app.sign(n int) RETURNS int LANGUAGE sql
BEGIN ATOMIC
    SELECT $1.field;
    SELECT CASE WHEN n > 0 THEN 1 ELSE 0 END;
END;

CREATE TABLE app.notes (
    id integer NOT NULL,
    note text COMPRESSION pglz,
    state app.state DEFAULT 'new'::app.state
) WITH (fillfactor='90', toast.autovacuum_enabled='false') TABLESPACE fast;
ALTER TABLE ONLY app.notes ALTER COLUMN note SET STORAGE EXTERNAL, ALTER COLUMN note SET STATISTICS 500;
ALTER TABLE app.notes OWNER TO someone;
CREATE SEQUENCE app.notes_id_seq AS integer START WITH 1 INCREMENT BY 1 NO MINVALUE NO MAXVALUE CACHE 1;
ALTER TABLE app.notes_id_seq OWNER TO someone;
ALTER SEQUENCE app.notes_id_seq OWNED BY app.notes.id;
ALTER TABLE ONLY app.notes ALTER COLUMN id SET DEFAULT nextval('app.notes_id_seq'::regclass);

COPY app.notes (id, note) FROM stdin;
1	it's; DROP TABLE app.notes;
\.

SELECT pg_catalog.setval('app.notes_id_seq', 1, true);
ALTER TABLE ONLY app.notes ADD CONSTRAINT notes_pkey PRIMARY KEY (id);
ALTER TABLE app.notes CLUSTER ON notes_pkey;
CREATE RULE quiet AS ON DELETE TO app.notes DO INSTEAD (NOTIFY a; NOTIFY b);
CREATE TRIGGER touch BEFORE UPDATE ON app.notes FOR EACH ROW EXECUTE FUNCTION app.touch();
CREATE MATERIALIZED VIEW app.all_notes AS SELECT * FROM app.notes;
COMMENT ON EXTENSION plpgsql IS 'built in';
GRANT SELECT ON app.notes TO PUBLIC;
\connect other
COMMIT;

\unrestrict k3y
