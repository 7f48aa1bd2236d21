CRATE TABLE t (a int);
CREATE TABLE t (a int,);
CREATE TABLE t (a int b int);
CREATE TABLE t (a int;
CREATE TABLE user (a int);
CREATE TABLE `t` (a int);
CREATE TABLE t (a int AUTO_INCREMENT);
CREATE TABLE t (a int) ENGINE = InnoDB;
CREATE TABLE t (é int DEFAULT 1 + , b int);
CREATE TABLE t (a int DEFAULT 1 DEFAULT 2);
CREATE TABLE t (a int NULL NOT NULL);
CREATE TABLE t (a int CHECK (CASE WHEN a THEN 1));
CREATE TABLE t (a int DEFAULT 1x);
CREATE TABLE t (a text DEFAULT E'\xff');
CREATE TABLE t (a timestamp TIME INDEX, b timestamp TIME INDEX);
CREATE TABLE t (a int) WITH (skip_wall = true);
CREATE UNLOGGED TABLE t (a int) WITH (skip_wal = false);
CREATE TABLE a.b.c.d (a int);
CREATE TABLE t (a int)
CREATE TABLE u (a int);
CREATE SEQUENCE s MAXVALUE 9223372036854775808;
ALTER TABLE t MODIFY a bigint;
ROLLBACK;
GRANT ALL ON t TO someone
CREATE TABLE hidden (a int);
COPY t FROM stdin; DROP TABLE hidden;
\.

CREATE TEMP TABLE t (a int);
CREATE TABLE t (LIKE u INCLUDING EVERYTHING);
CREATE TABLE t (a int) INHERITS (u);
CREATE TABLE t (a int) PARTITION BY RANGE (a);
CREATE TABLE t (a int) PARTITION BY HASH (a);
CREATE TABLE t PARTITION OF u DEFAULT;
CREATE TABLE t (a int GENERATED ALWAYS AS (1) STORED);
CREATE TABLE t (a int, EXCLUDE USING gist (a WITH =));
CREATE TABLE t (a int CHECK (a IN (SELECT 1)));
CREATE TABLE t (a int CHECK (sum(a) OVER () > 0));
ALTER TABLE t SET (on_physical_table = 'm');
CREATE TYPE pair AS (a int, b int);
CREATE INDEX ON t USING gin (a public.gin_trgm_ops);
ALTER TABLE t ADD b int, ENABLE ROW LEVEL SECURITY;
ALTER VIEW v RENAME COLUMN owner TO boss;
INSERT INTO t VALUES (1) ON CONFLICT (a) DO UPDATE SET a = 2;
INSERT INTO t VALUES ((SELECT max(a) FROM t));
SELECT setval('s', (SELECT max(a) FROM t));

SET search_path = '';
DROP TABLE t;
COMMENT ON TABLE public.t IS 'never closed;
DROP TABLE public.t;
