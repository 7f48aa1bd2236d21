CREATE SCHEMA "Shop Floor";
CREATE TYPE mood AS ENUM ('sad', 'it''s fine', 'glad');
CREATE SEQUENCE countdown AS smallint INCREMENT -2 START 10 MAXVALUE 100 CACHE 5 CYCLE;
CREATE SEQUENCE tickets NO MINVALUE START WITH 7;

CREATE TABLE types (
    a int2, b int, c int8, d float(24), e float, f double precision, g decimal(10, 2), h numeric(5, -1), i dec,
    j char, k character varying(10), l national character(3), m text COLLATE pg_catalog."C", n bytea, o bool,
    p date, q time(3) with time zone, r timestamp(0) without time zone, s timestamptz, t interval day to second(2),
    u uuid, v jsonb, w inet, x bit varying(4), y int[3][], z varchar(2) ARRAY, moods public.mood[], span pg_catalog.int4range
);

CREATE TABLE IF NOT EXISTS "Shop Floor".customers (
    id bigint GENERATED ALWAYS AS IDENTITY (START WITH 100 INCREMENT BY 10) PRIMARY KEY,
    email text NOT NULL CONSTRAINT one_email UNIQUE NULLS NOT DISTINCT,
    "select" text DEFAULT 'a' COLLATE "C" NOT NULL,
    mood mood DEFAULT 'glad',
    referrer bigint REFERENCES "Shop Floor".customers ON DELETE SET NULL DEFERRABLE INITIALLY DEFERRED
);

CREATE TABLE orders (
    id serial,
    line smallserial,
    ticket int DEFAULT nextval('tickets'),
    old_style int DEFAULT nextval('tickets'::text),
    borrowed bigint DEFAULT nextval('"Shop Floor".customers_id_seq'),
    customer bigint,
    key text,
    time timestamp DEFAULT now(),
    exclude bool NULL,
    PRIMARY KEY (id, line) INCLUDE (key) WITH (fillfactor = 70),
    UNIQUE (ticket),
    CHECK (line > 0),
    FOREIGN KEY (customer) REFERENCES "Shop Floor".customers (id) MATCH FULL ON UPDATE CASCADE ON DELETE RESTRICT
);

CREATE UNLOGGED TABLE nothing ();
CREATE INDEX ON orders (customer DESC NULLS LAST, key COLLATE "C" text_pattern_ops) INCLUDE (time);
CREATE UNIQUE INDEX by_key ON ONLY orders (lower(key), (id + 1)) WHERE NOT exclude;
CREATE INDEX IF NOT EXISTS by_document ON types USING gin (v jsonb_path_ops) WITH (fastupdate = off);

COMMENT ON SCHEMA "Shop Floor" IS 'back\slash';
COMMENT ON TABLE orders IS E'two\nlines';
COMMENT ON COLUMN "Shop Floor".customers."select" IS 'a reserved word';
COMMENT ON CONSTRAINT one_email ON "Shop Floor".customers IS 'the constraint';
COMMENT ON INDEX "Shop Floor".one_email IS 'its index';
COMMENT ON INDEX by_key IS 'partial';
COMMENT ON SEQUENCE tickets IS 'shared';
COMMENT ON TYPE mood IS 'how it goes';

CREATE TABLE bare_copy (first int, LIKE "Shop Floor".customers, last int);
CREATE TABLE full_copy (LIKE "Shop Floor".customers INCLUDING ALL EXCLUDING COMMENTS INCLUDING STORAGE);
