-- A dropped table gives up its names, and keeps nothing else from being dropped.
CREATE TYPE mood AS ENUM ('calm');
--> + type mood
-->   + ["calm"]
CREATE SEQUENCE shared;
--> + sequence shared
-->   + bigint from 1 by 1 in 1..=9223372036854775807
CREATE TABLE parent (id int PRIMARY KEY);
--> + table parent
-->   + id integer not null
-->   + constraint parent_pkey primary key (id)
CREATE TABLE t (id serial PRIMARY KEY, m mood, n int DEFAULT nextval('shared'), p int REFERENCES parent);
--> + table t
-->   + id integer not null default nextval('public.t_id_seq'::regclass)
-->   + m public.mood
-->   + n integer default nextval('public.shared'::regclass)
-->   + p integer
-->   + constraint t_pkey primary key (id)
-->   + constraint t_p_fkey (p) references parent (id)
--> + sequence t_id_seq
-->   + integer from 1 by 1 in 1..=2147483647 owned
CREATE INDEX by_n ON t (n);
--> table t
-->   + index by_n btree (n)
--> 1 region(s) of t: version 2
DROP TABLE t;
--> table t becomes table t_dropped_7
-->   - id integer not null default nextval('public.t_id_seq'::regclass)
-->   - n integer default nextval('public.shared'::regclass)
-->   - constraint t_p_fkey (p) references parent (id)
-->   + id integer not null default nextval('public.t_id_seq_dropped_7'::regclass)
-->   + n integer
--> sequence t_id_seq becomes sequence t_id_seq_dropped_7
--> 1 region(s) of t_dropped_7: version 3
--> loses all rows of table t
CREATE TABLE t (id serial PRIMARY KEY, n int);
--> + table t
-->   + id integer not null default nextval('public.t_id_seq'::regclass)
-->   + n integer
-->   + constraint t_pkey primary key (id)
--> + sequence t_id_seq
-->   + integer from 1 by 1 in 1..=2147483647 owned
CREATE INDEX by_n ON t (n);
--> table t
-->   + index by_n btree (n)
--> 1 region(s) of t: version 2
UNDROP TABLE t;
--> AlreadyExists: t exists again. Give the dropped table another name, with AS
DROP TYPE mood;
--> - type mood
DROP SEQUENCE shared;
--> - sequence shared
UNDROP TABLE t AS old;
--> + type mood
-->   + ["calm"]
--> table t_dropped_7 becomes table old
-->   - id integer not null default nextval('public.t_id_seq_dropped_7'::regclass)
-->   - constraint t_pkey primary key (id)
-->   - index by_n btree (n)
-->   + id integer not null default nextval('public.old_id_seq'::regclass)
-->   + constraint old_pkey primary key (id)
-->   + constraint t_p_fkey (p) references parent (id) not valid
-->   + index old_idx btree (n)
--> sequence t_id_seq_dropped_7 becomes sequence old_id_seq
--> 1 region(s) of old: version 4
--> warning: type mood is back too
--> warning: index t_pkey is now old_pkey: its name is taken
--> warning: index by_n is now old_idx: its name is taken
--> warning: sequence t_id_seq is now old_id_seq: its name is taken
--> warning: column n of table old has lost its default, nextval('public.shared'::regclass): sequence shared does not exist
--> warning: constraint t_p_fkey of table old is NOT VALID until you run ALTER TABLE ... VALIDATE CONSTRAINT
UNDROP TABLE t;
--> NotFound: no dropped table t is kept. See: metasrv table list --dropped

-- The last one that was dropped under a name comes back first.
DROP TABLE t;
--> table t becomes table t_dropped_10
-->   - id integer not null default nextval('public.t_id_seq'::regclass)
-->   + id integer not null default nextval('public.t_id_seq_dropped_10'::regclass)
--> sequence t_id_seq becomes sequence t_id_seq_dropped_10
--> 1 region(s) of t_dropped_10: version 3
--> loses all rows of table t
CREATE TABLE t (later int);
--> + table t
-->   + later integer
DROP TABLE t;
--> table t becomes table t_dropped_13
--> 1 region(s) of t_dropped_13: version 2
--> loses all rows of table t
UNDROP TABLE t;
--> table t_dropped_13 becomes table t
--> 1 region(s) of t: version 3
PURGE TABLE t;
--> - table t_dropped_10
--> - sequence t_id_seq_dropped_10
--> loses all rows of table t_dropped_10
PURGE TABLE t;
--> NotFound: no dropped table t is kept. See: metasrv table list --dropped
PURGE TABLE IF EXISTS t;
--> warning: no dropped table t is kept. See: metasrv table list --dropped, skipping
DROP TABLE t PURGE;
--> - table t
--> loses all rows of table t
UNDROP TABLE t;
--> NotFound: no dropped table t is kept. See: metasrv table list --dropped

-- A logical table needs its physical table.
CREATE SCHEMA s;
--> + schema default.s
CREATE TABLE s.host (id int);
--> + table default.s.host
-->   + id integer
CREATE TABLE s.guest (id int) WITH (on_physical_table = 's.host');
--> + table default.s.guest
-->   + id integer
-->   + on default.s.host
DROP SCHEMA s CASCADE;
--> - schema default.s
--> table default.s.host becomes table default.s.host_dropped_16
--> table default.s.guest becomes table default.s.guest_dropped_18
-->   - on default.s.host
-->   + on default.s.host_dropped_16
--> 1 region(s) of default.s.host_dropped_16: version 2
--> 1 region(s) of default.s.guest_dropped_18: version 2
--> loses all rows of table default.s.host
--> loses all rows of table default.s.guest
UNDROP TABLE s.host;
--> NotFound: schema default.s does not exist. Create it with: CREATE SCHEMA s
CREATE SCHEMA s;
--> + schema default.s
UNDROP TABLE s.guest;
--> Invalid: table default.s.guest lives in a dropped table. First run: UNDROP TABLE default.s.host_dropped_16
UNDROP TABLE s.host;
--> table default.s.host_dropped_16 becomes table default.s.host
--> table default.s.guest_dropped_18
-->   - on default.s.host_dropped_16
-->   + on default.s.host
--> 1 region(s) of default.s.host: version 3
UNDROP TABLE s.guest;
--> table default.s.guest_dropped_18 becomes table default.s.guest
--> 1 region(s) of default.s.guest: version 3
DROP TABLE s.guest;
--> table default.s.guest becomes table default.s.guest_dropped_18
--> 1 region(s) of default.s.guest_dropped_18: version 4
--> loses all rows of table default.s.guest
DROP TABLE s.host PURGE;
--> - table default.s.host
--> - table default.s.guest_dropped_18
--> loses all rows of table default.s.host
--> loses all rows of table default.s.guest_dropped_18
UNDROP TABLE s.guest;
--> NotFound: no dropped table default.s.guest is kept. See: metasrv table list --dropped
