-- The columns that an UPDATE cannot assign, since another region, table or job would have to follow.
CREATE TABLE t (id int PRIMARY KEY, code int UNIQUE, n serial, note text, spare text);
--> + table t
-->   + id integer not null
-->   + code integer
-->   + n integer not null default nextval('public.t_n_seq'::regclass)
-->   + note text
-->   + spare text
-->   + constraint t_pkey primary key (id)
-->   + constraint t_code_key unique (code)
--> + sequence t_n_seq
-->   + integer from 1 by 1 in 1..=2147483647 owned
CREATE TABLE u (part int, code int REFERENCES t (code)) PARTITION BY HASH (part) PARTITIONS 2;
--> table t
--> + table u
-->   + part integer
-->   + code integer
-->   + constraint u_code_fkey (code) references t (code)
-->   + PARTITION BY HASH (part) PARTITIONS 2
--> 1 region(s) of t: version 2
UPDATE t SET id = id + 1;
--> Unsupported: cannot update column id of table t: it is in the primary key
UPDATE t SET code = 1;
--> Unsupported: cannot update column code of table t: constraint u_code_fkey of table u refers to it
UPDATE u SET part = 1;
--> Unsupported: cannot update column part of table u: the table is partitioned on it
UPDATE t SET n = DEFAULT;
--> Unsupported: cannot update column n of table t: nextval is supported only in a default and in INSERT
CREATE SINK audit FROM t (id, note) WITH (connector = 'jsonl', path = 'audit.jsonl');
--> + job t
-->   + materialize t
--> + sink audit
-->   + merge t
-->   + write 2 columns to audit.jsonl
UPDATE t SET note = 'x';
--> InUse: cannot update column note of table t: sink audit uses it. First run: DROP SINK audit
UPDATE t SET spare = note;
--> table t
--> job t
--> sink audit
--> 1 region(s) of t: version 3; spare = note
--> loses the former values of column spare of table t

-- Only their versions keep a reader from seeing one table emptied and the other not, or half of a scan.
CREATE TABLE a (id int);
--> + table a
-->   + id integer
CREATE TABLE b (id int);
--> + table b
-->   + id integer
TRUNCATE a;
--> table a
--> 1 region(s) of a: version 2; truncate
--> loses all rows of table a
TRUNCATE a, b;
--> table a
--> table b
--> 1 region(s) of a: version 3; truncate
--> 1 region(s) of b: version 2; truncate
--> loses all rows of table a
--> loses all rows of table b

-- A default that no actor evaluates still raises the version, so the jobs must be replaced.
ALTER TABLE t ALTER n DROP DEFAULT;
--> table t
-->   - n integer not null default nextval('public.t_n_seq'::regclass)
-->   + n integer not null
--> job t
--> sink audit
--> 1 region(s) of t: version 4
