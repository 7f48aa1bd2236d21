CREATE TABLE m (ts timestamp TIME INDEX, id int UNIQUE) WITH (skip_wal = true);
--> + table m
-->   + ts timestamp without time zone not null
-->   + id integer
-->   + constraint m_id_key unique (id)
-->   + time index ts
-->   + skip_wal
CREATE TABLE bad (ts int TIME INDEX);
--> Invalid: column ts of table bad is the TIME INDEX, so it must be a timestamp, not integer
CREATE TABLE bad (m int REFERENCES m (id));
--> Invalid: a foreign key of table bad: table m may lose rows in a crash, so only another skip_wal table may refer to it
ALTER TABLE m RENAME ts TO at;
--> table m
-->   - ts timestamp without time zone not null
-->   - time index ts
-->   + at timestamp without time zone not null
-->   + time index at
--> 1 region(s) of m: version 2
ALTER TABLE m ALTER at DROP NOT NULL;
--> Invalid: column at of table m: it is the TIME INDEX, so it cannot be null
ALTER TABLE m ALTER at TYPE date;
--> Invalid: column at of table m is the TIME INDEX, so it must be a timestamp, not date
ALTER TABLE m DROP at;
--> InUse: cannot drop column at of table m: it is the TIME INDEX

-- A check or a unique index is refused if SQLite cannot enforce it.
CREATE TABLE t (a int CHECK (a > 0), s text);
--> + table t
-->   + a integer
-->   + s text
-->   + constraint t_a_check check a > 0
CREATE UNIQUE INDEX ON t (lower(s));
--> table t
-->   + unique index t_lower_idx btree (lower(s))
--> 1 region(s) of t: version 2
ALTER TABLE t ADD CHECK (my_function(a));
--> Unsupported: table t: node 2 cannot enforce check constraint t_a_check1: it runs on SQLite, and metasrv cannot evaluate the function my_function(). Declare it NOT ENFORCED, or keep the table on PostgreSQL datanodes
CREATE TABLE c (s text COLLATE "en-x-icu" CHECK (s < 'm'));
--> Unsupported: table c: node 1 cannot enforce check constraint c_s_check: it runs on SQLite, and metasrv cannot evaluate the operator < under collation "en-x-icu". Declare it NOT ENFORCED, or keep the table on PostgreSQL datanodes
CREATE UNIQUE INDEX ON t (initcap(s));
--> Unsupported: table t: node 2 cannot enforce unique index t_initcap_idx: it runs on SQLite, and metasrv cannot evaluate the function initcap(). Make the index without UNIQUE, or keep the table on PostgreSQL datanodes
CREATE UNIQUE INDEX ON t (a) WHERE s ~ '(a)\1';
--> Unsupported: table t: node 2 cannot enforce unique index t_a_idx: it runs on SQLite, and metasrv cannot evaluate the pattern "(a)\\1", with a back reference, a word boundary or another such escape. Make the index without UNIQUE, or keep the table on PostgreSQL datanodes
ALTER TABLE t ALTER s TYPE text COLLATE "tr-x-icu";
--> Unsupported: table t: node 2 cannot enforce unique index t_lower_idx: it runs on SQLite, and metasrv cannot evaluate the function lower() under collation "tr-x-icu". Make the index without UNIQUE, or keep the table on PostgreSQL datanodes
CREATE INDEX ON t (a) WHERE a > 1;
--> table t
-->   + index t_a_idx btree (a) where a > 1
--> 1 region(s) of t: version 3
CREATE INDEX ON t USING gin (s gin_trgm_ops);
--> table t
-->   + index t_s_idx gin (s gin_trgm_ops)
--> 1 region(s) of t: version 4
--> warning: index t_s_idx: operator class gin_trgm_ops is not built in, so every shard must provide it

-- A default must be one that metasrv can evaluate.
ALTER TABLE t ALTER s SET DEFAULT my_function();
--> Unsupported: column s of table t: its default: metasrv cannot evaluate the function my_function(). Use a simpler default, or have writers give the value
CREATE TABLE d (a int DEFAULT nosuchfn(3));
--> Unsupported: column a of table d: its default: metasrv cannot evaluate the function nosuchfn(). Use a simpler default, or have writers give the value
ALTER TABLE t ADD b text DEFAULT my_function();
--> Unsupported: column b of table t: its default: metasrv cannot evaluate the function my_function(). Use a simpler default, or have writers give the value
CREATE SEQUENCE n;
--> + sequence n
-->   + bigint from 1 by 1 in 1..=9223372036854775807
ALTER TABLE t ADD b int DEFAULT nextval('n') * 2;
--> Unsupported: column b of table t: existing rows can be numbered by a bare nextval only. Add the column without this default, then set it
ALTER TABLE t ADD CHECK (a < nextval('n'));
--> Unsupported: a check of table t: nextval is supported only in a default and in INSERT

-- Only the rows can tell whether an expression that metasrv cannot evaluate is needed.
CREATE TABLE w (s text);
--> + table w
-->   + s text
UPDATE w SET s = initcap(s);
--> table w
--> 1 region(s) of w: version 2; s = initcap(s)
--> loses the former values of column s of table w
--> warning: table w: metasrv cannot evaluate the function initcap(), so this fails if a row needs it
