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

-- What SQLite does not enforce is warned of once, when it is made.
CREATE TABLE t (a int CHECK (a > 0), s text);
--> + table t
-->   + a integer
-->   + s text
-->   + constraint t_a_check check a > 0
--> warning: table t: check constraint t_a_check is recorded but not enforced on SQLite regions
CREATE UNIQUE INDEX ON t (lower(s));
--> table t
-->   + unique index t_lower_idx btree (lower(s))
--> 1 region(s) of t: version 2
--> warning: table t: expression index t_lower_idx is recorded but not enforced on SQLite regions
CREATE INDEX ON t (a) WHERE a > 1;
--> table t
-->   + index t_a_idx btree (a) where a > 1
--> 1 region(s) of t: version 3
--> warning: table t: partial index t_a_idx is recorded but not enforced on SQLite regions
CREATE INDEX ON t USING gin (s gin_trgm_ops);
--> table t
-->   + index t_s_idx gin (s gin_trgm_ops)
--> 1 region(s) of t: version 4
--> warning: index t_s_idx: operator class gin_trgm_ops is not built in, so every shard must provide it

-- Anything may be recorded, but only what metasrv can evaluate gives a row its value.
ALTER TABLE t ALTER s SET DEFAULT my_function();
--> table t
-->   - s text
-->   + s text default my_function()
--> 1 region(s) of t: version 5
INSERT INTO t (a) VALUES (1);
--> Unsupported: INSERT INTO t, row 1: column "s": metasrv cannot evaluate the function my_function() (in its default; give the column a value)
ALTER TABLE t ADD b text DEFAULT my_function();
--> Unsupported: column b of table t: metasrv cannot evaluate the function my_function(), which the table's rows need. Use a simpler expression
CREATE SEQUENCE n;
--> + sequence n
-->   + bigint from 1 by 1 in 1..=9223372036854775807
ALTER TABLE t ADD b int DEFAULT nextval('n') * 2;
--> Unsupported: column b of table t: existing rows can be numbered by a bare nextval only. Add the column without this default, then set it
ALTER TABLE t ADD CHECK (a < nextval('n'));
--> Unsupported: a check of table t: nextval is supported only in a default and in INSERT
