CREATE SCHEMA s;
--> + schema default.s
CREATE SCHEMA s;
--> AlreadyExists: schema default.s already exists
CREATE SCHEMA IF NOT EXISTS s;
--> warning: schema default.s already exists, skipping
CREATE SCHEMA pg_mine;
--> Invalid: schema default.pg_mine has a name that PostgreSQL reserves. Choose another
CREATE TABLE t (id serial PRIMARY KEY);
--> + table t
-->   + id integer not null default nextval('public.t_id_seq'::regclass)
-->   + constraint t_pkey primary key (id)
--> + sequence t_id_seq
-->   + integer from 1 by 1 in 1..=2147483647 owned
CREATE TABLE c (t int REFERENCES t, n int DEFAULT nextval('t_id_seq'));
--> + table c
-->   + t integer
-->   + n integer default nextval('public.t_id_seq'::regclass)
-->   + constraint c_t_fkey (t) references t (id)
CREATE TYPE e AS ENUM ('a');
--> + type e
-->   + ["a"]
ALTER TABLE c ADD e e;
--> table c
-->   + e public.e
--> 1 region(s) of c: version 2

-- A table moves with its indexes and sequences.
CREATE SEQUENCE s.t_pkey;
--> + sequence default.s.t_pkey
-->   + bigint from 1 by 1 in 1..=9223372036854775807
ALTER SEQUENCE s.t_pkey OWNED BY t.id;
--> Invalid: sequence default.s.t_pkey: it must be in the same schema as its owner, table t
ALTER TABLE t SET SCHEMA s;
--> AlreadyExists: default.s.t_pkey already exists, as a sequence
ALTER SEQUENCE s.t_pkey RENAME TO free;
--> sequence default.s.t_pkey becomes sequence default.s.free
ALTER SEQUENCE t_id_seq SET SCHEMA s;
--> Invalid: sequence t_id_seq is owned by a column, and moves only with its table
ALTER TABLE t SET SCHEMA missing;
--> NotFound: schema default.missing does not exist. Create it with: CREATE SCHEMA missing
ALTER TABLE t SET SCHEMA s;
--> table t becomes table default.s.t
-->   - id integer not null default nextval('public.t_id_seq'::regclass)
-->   + id integer not null default nextval('s.t_id_seq'::regclass)
--> sequence t_id_seq becomes sequence default.s.t_id_seq
--> table c
-->   - n integer default nextval('public.t_id_seq'::regclass)
-->   - constraint c_t_fkey (t) references t (id)
-->   + n integer default nextval('s.t_id_seq'::regclass)
-->   + constraint c_t_fkey (t) references default.s.t (id)
--> 1 region(s) of default.s.t: version 2
--> 1 region(s) of c: version 3
ALTER TYPE e SET SCHEMA s;
--> table c
-->   - e public.e
-->   + e s.e
--> type e becomes type default.s.e
--> 1 region(s) of c: version 4

-- A cascade reaches into other schemas.
DROP SCHEMA s;
--> InUse: cannot drop schema default.s: it holds type default.s.e, sequence default.s.free, table default.s.t and 1 more. Add CASCADE to drop all that it holds
DROP SCHEMA IF EXISTS s, missing CASCADE;
--> - schema default.s
--> - table default.s.t
--> - sequence default.s.t_id_seq
--> table c
-->   - n integer default nextval('s.t_id_seq'::regclass)
-->   - e s.e
-->   - constraint c_t_fkey (t) references default.s.t (id)
-->   + n integer
--> - type default.s.e
--> - sequence default.s.free
--> 1 region(s) of c: version 5
--> loses all rows of table default.s.t
--> loses all values of column e of table c
--> warning: schema default.missing does not exist, skipping
--> warning: drop cascades to constraint c_t_fkey of table c
--> warning: drop cascades to the default of column n of table c
--> warning: drop cascades to column e of table c
DROP TABLE IF EXISTS s.t;
--> warning: table default.s.t does not exist, skipping
