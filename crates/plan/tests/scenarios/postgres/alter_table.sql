CREATE TABLE t (id int PRIMARY KEY, a int CHECK (a > 0), b text, CHECK (a < id));
--> + table t
-->   + id integer not null
-->   + a integer
-->   + b text
-->   + constraint t_a_check check a > 0
-->   + constraint t_check check a < id
-->   + constraint t_pkey primary key (id)
CREATE INDEX partial ON t (id) WHERE b IS NOT NULL;
--> table t
-->   + index partial btree (id) where b IS NOT NULL
--> 1 region(s) of t: version 2
ALTER TABLE IF EXISTS missing ADD a int;
--> warning: table missing does not exist, skipping

-- Existing rows get a new column's default, and now() is one value for all.
ALTER TABLE t ADD at timestamptz NOT NULL DEFAULT now(), ADD n serial, ADD token uuid DEFAULT gen_random_uuid();
--> table t
-->   + at timestamp with time zone not null default now()
-->   + n integer not null default nextval('public.t_n_seq'::regclass)
-->   + token uuid default gen_random_uuid()
--> + sequence t_n_seq
-->   + integer from 1 by 1 in 1..=2147483647 owned
--> 1 region(s) of t: version 3; at = '2024-01-01 00:00:00+00'::timestamp with time zone; token = gen_random_uuid(); number n by 1
ALTER TABLE t ADD day date DEFAULT 'today', ALTER day SET DEFAULT NULL;
--> table t
-->   + day date
--> 1 region(s) of t: version 4; day = '2024-01-01'::date
ALTER TABLE t ADD c int DEFAULT 1, ALTER c SET DEFAULT 2;
--> table t
-->   + c integer default 2
--> 1 region(s) of t: version 5; c = 1
ALTER TABLE t ADD IF NOT EXISTS c int UNIQUE;
--> warning: column c of table t already exists, skipping
ALTER TABLE t ADD c int;
--> AlreadyExists: column c of table t already exists
ALTER TABLE t ADD short varchar(2) DEFAULT 'long';
--> Invalid: column short of table t: value too long for type character varying(2)

-- Drops come first, then types, new columns, keys and the rest, in whatever order they are written.
ALTER TABLE t ADD UNIQUE (d), ALTER d SET NOT NULL, ADD d int, ADD c text, DROP c;
--> table t
-->   - c integer default 2
-->   + d integer not null
-->   + c text
-->   + constraint t_d_key unique (d)
--> 1 region(s) of t: version 6
--> loses all values of column c of table t
ALTER TABLE t ADD e int, DROP e;
--> NotFound: column e of table t does not exist
ALTER TABLE t ADD e int, ALTER e TYPE bigint;
--> NotFound: column e of table t does not exist
ALTER TABLE t ALTER d TYPE bigint, ALTER d TYPE numeric;
--> Invalid: column d of table t: its type cannot change twice in one statement
ALTER TABLE t ALTER d TYPE bigint USING d + n, DROP n;
--> table t
-->   - n integer not null default nextval('public.t_n_seq'::regclass)
-->   - d integer not null
-->   + d bigint not null
--> - sequence t_n_seq
--> 1 region(s) of t: version 7; d = d + n
--> loses the exact values of column d of table t, converted from integer to bigint
--> loses all values of column n of table t
ALTER TABLE t ALTER id DROP NOT NULL;
--> Invalid: column id of table t: it is in the primary key, so it cannot be null. Drop the key first
ALTER TABLE t ADD PRIMARY KEY (d), DROP CONSTRAINT t_pkey, ALTER id DROP NOT NULL;
--> table t
-->   - id integer not null
-->   - constraint t_pkey primary key (id)
-->   + id integer
-->   + constraint t_pkey primary key (d)
--> 1 region(s) of t: version 8

-- A column takes its constraints and indexes along.
ALTER TABLE t RENAME b TO body;
--> table t
-->   - b text
-->   - index partial btree (id) where b IS NOT NULL
-->   + body text
-->   + index partial btree (id) where body IS NOT NULL
--> 1 region(s) of t: version 9
ALTER TABLE t RENAME a TO id;
--> AlreadyExists: column id of table t already exists
ALTER TABLE t DROP a, DROP IF EXISTS a;
--> table t
-->   - a integer
-->   - constraint t_a_check check a > 0
-->   - constraint t_check check a < id
--> 1 region(s) of t: version 10
--> loses all values of column a of table t
--> warning: column a of table t does not exist, skipping
ALTER TABLE t DROP CONSTRAINT missing;
--> NotFound: constraint missing of table t does not exist

-- Only what the regions hold raises their version.
ALTER TABLE t ALTER body SET DEFAULT 'x';
--> table t
-->   - body text
-->   + body text default 'x'
--> 1 region(s) of t: version 11
ALTER TABLE t ALTER body SET DEFAULT 'x';
ALTER TABLE t ADD CONSTRAINT filled CHECK (body <> '') NOT VALID;
--> table t
-->   + constraint filled check body <> '' not valid
--> 1 region(s) of t: version 12
ALTER TABLE t VALIDATE CONSTRAINT filled;
--> table t
-->   - constraint filled check body <> '' not valid
-->   + constraint filled check body <> ''
--> 1 region(s) of t: version 13
ALTER TABLE t RENAME CONSTRAINT filled TO t_d_key;
--> AlreadyExists: constraint t_d_key of table t already exists
ALTER TABLE t RENAME TO partial;
--> AlreadyExists: partial already exists, as an index of table t
ALTER TABLE t RENAME TO u;
--> table t becomes table u
--> 1 region(s) of u: version 14
