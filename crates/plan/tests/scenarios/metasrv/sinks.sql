CREATE TABLE t (id int PRIMARY KEY, a int, b text);
--> + table t
-->   + id integer not null
-->   + a integer
-->   + b text
-->   + constraint t_pkey primary key (id)
CREATE TABLE keyless (a int);
--> + table keyless
-->   + a integer
CREATE UNLOGGED TABLE fleeting (id int PRIMARY KEY);
--> + table fleeting
-->   + id integer not null
-->   + constraint fleeting_pkey primary key (id)
-->   + skip_wal
CREATE SINK copy FROM t WITH (connector = 'postgres', url = 'postgres://db', table = 't', auto_refresh_schema = true);
--> + job t
-->   + materialize t
--> + sink copy
-->   + merge t
-->   + write 3 columns to public.t refreshed through 1
CREATE SINK audit FROM t (id, a) WITH (connector = 'jsonl', path = 'logs/t.jsonl');
--> + sink audit
-->   + merge t
-->   + write 2 columns to logs/t.jsonl
CREATE SINK IF NOT EXISTS audit FROM t WITH (connector = 'jsonl', path = 'other');
--> warning: sink audit already exists, skipping
CREATE SINK bad FROM t WITH (connector = 'jsonl', path = 'Logs/T.jsonl');
--> InUse: sink bad: sink audit already writes to 'Logs/T.jsonl'. Choose another path
CREATE SINK bad FROM t WITH (connector = 'jsonl', path = 'logs/../../t.jsonl');
--> Invalid: sink bad: its path must lie inside the datanode's --sink-dir. Write a relative one, such as 'audit/orders.jsonl', in which no name starts with a dot
CREATE SINK bad FROM t WITH (connector = 'jsonl', path = '/t.jsonl');
--> Invalid: sink bad: its path must lie inside the datanode's --sink-dir. Write a relative one, such as 'audit/orders.jsonl', in which no name starts with a dot
CREATE SINK bad FROM fleeting WITH (connector = 'jsonl', path = 'f');
--> Invalid: sink bad: table fleeting has skip_wal, so a crash could lose the sink's place. Use a logged table
CREATE SINK bad FROM keyless WITH (connector = 'postgres', url = 'postgres://db', table = 't');
--> Invalid: sink bad: table keyless has no primary key to tell its rows apart by. Add one
CREATE SINK bad FROM t (a) WITH (connector = 'postgres', url = 'postgres://db', table = 't');
--> Invalid: sink bad: it finds rows by the key of table t. Add column id

-- A sink holds on to the columns that it writes. One that refreshes its schema lets all but the key go.
ALTER TABLE t DROP a;
--> InUse: cannot drop column a of table t: sink audit uses it. First run: DROP SINK audit
ALTER TABLE t DROP b;
--> table t
-->   - b text
--> job t
--> sink copy
-->   - write 3 columns to public.t refreshed through 1
-->   + write 3 columns to public.t refreshed through 2
--> sink audit
--> 1 region(s) of t: version 2
--> loses all values of column b of table t
ALTER TABLE t DROP id;
--> InUse: cannot drop column id of table t: sink copy uses it. First run: DROP SINK copy
ALTER TABLE t ADD c int DEFAULT 1;
--> InUse: cannot add column c of table t with a default: sink copy would not get the values of the existing rows. Add it without, and then SET DEFAULT
ALTER TABLE t ADD c int;
--> table t
-->   + c integer
--> job t
--> sink copy
-->   - write 3 columns to public.t refreshed through 2
-->   + write 3 columns to public.t refreshed through 3
--> sink audit
--> 1 region(s) of t: version 3
ALTER TABLE t RENAME c TO d;
--> InUse: cannot rename column c of table t: sink copy uses it. First run: DROP SINK copy
ALTER TABLE t ALTER a TYPE int USING a + 1;
--> InUse: cannot change the type of column a of table t: sink copy uses it. First run: DROP SINK copy
DROP TABLE t;
--> InUse: cannot drop table t: it is needed by sink copy, sink audit. Add CASCADE to drop that too
DROP SINK audit, copy;
--> - job t
--> - sink copy
--> - sink audit
DROP SINK IF EXISTS audit;
--> warning: sink audit does not exist, skipping

-- Into a table.
CREATE SCHEMA other;
--> + schema default.other
CREATE TABLE other.u (id bigint PRIMARY KEY, a int, seen timestamptz DEFAULT now());
--> + table default.other.u
-->   + id bigint not null
-->   + a integer
-->   + seen timestamp with time zone default now()
-->   + constraint u_pkey primary key (id)
CREATE SINK bad INTO other.u AS SELECT id + 1, a FROM t;
--> Invalid: sink bad: the primary key of table default.other.u must contain the whole key of table t. Select id, unchanged, into it
CREATE SINK bad INTO other.u AS SELECT a, id FROM t;
--> Invalid: sink bad: the primary key of table default.other.u must contain the whole key of table t. Select id, unchanged, into it
CREATE SINK bad INTO other.u AS SELECT id, a, now() FROM t;
--> Invalid: sink bad: column seen of table default.other.u: the expression must be immutable, and not depend on the time, the time zone or chance
CREATE SINK bad INTO other.u AS SELECT id, my_function(a) FROM t;
--> Unsupported: sink bad: column a of table default.other.u: metasrv cannot evaluate the function my_function()
CREATE SINK bad INTO other.u AS SELECT id, absent FROM t;
--> Invalid: sink bad: column a of table default.other.u: column absent does not exist
CREATE SINK bad INTO other.u AS SELECT id FROM t WHERE a;
--> Invalid: sink bad: WHERE: type boolean is needed, but the expression is of type integer; add a cast
CREATE SINK bad INTO other.u (id) AS SELECT id, a FROM t;
--> Invalid: sink bad: it selects 2 values for 1 columns of table default.other.u
CREATE SINK bad INTO keyless AS SELECT id FROM t;
--> Invalid: sink bad: table keyless has no primary key to tell its rows apart by. Add one
CREATE SINK bad INTO t FROM t;
--> Invalid: sink bad: the changes of table t would flow back into it. Choose another target
CREATE SINK feed INTO other.u (a, id) AS SELECT a * 2, id FROM t WHERE c > 0;
--> + job t
-->   + materialize t
--> + sink feed
-->   + merge t
-->   + select a * 2, id where c > 0
-->   + write table default.other.u
--> + job default.other.u
-->   + materialize default.other.u
CREATE SINK bad INTO t AS SELECT id FROM other.u;
--> Invalid: sink bad: the changes of table default.other.u would flow back into it. Choose another target
ALTER TABLE t DROP c;
--> InUse: cannot drop column c of table t: sink feed uses it. First run: DROP SINK feed
ALTER TABLE other.u DROP a;
--> InUse: cannot drop column a of table default.other.u: sink feed uses it. First run: DROP SINK feed
ALTER TABLE other.u ADD n serial;
--> Invalid: column n of table default.other.u is not filled by sink feed, so it cannot draw on a sequence
ALTER TABLE other.u ALTER seen DROP DEFAULT, ALTER seen SET NOT NULL;
--> Invalid: column seen of table default.other.u is not filled by sink feed, so it cannot be NOT NULL without a default
ALTER TABLE other.u ADD UNIQUE (a);
--> Invalid: table default.other.u is written by sink feed, so only its primary key can be unique. Make u_a_key a plain index
ALTER TABLE other.u DROP seen;
--> table default.other.u
-->   - seen timestamp with time zone default now()
--> sink feed
--> job default.other.u
--> 1 region(s) of default.other.u: version 2
--> loses all values of column seen of table default.other.u

-- Cascades reach across schemas.
CREATE SOURCE other.shop WITH (connector = 'postgres', url = 'postgres://db');
--> + source default.other.shop
-->   + postgres://db
CREATE TABLE fed (id bigint) FROM other.shop TABLE 'orders';
--> + table fed
-->   + id bigint not null
-->   + constraint fed_pkey primary key (id)
--> + job fed
-->   + read public.orders at postgres://db snapshots 1
-->   + materialize fed
CREATE SINK bad INTO fed AS SELECT id FROM t;
--> InUse: sink bad: cannot write into table fed: source default.other.shop feeds it. Change the rows at the source, or first run: ALTER TABLE fed DROP CONNECTOR
CREATE SINK other.log FROM keyless WITH (connector = 'jsonl', path = 'logs/t.jsonl');
--> + job keyless
-->   + materialize keyless
--> + sink default.other.log
-->   + merge keyless
-->   + write 1 columns to logs/t.jsonl
DROP SCHEMA other;
--> InUse: cannot drop schema default.other: it holds sink default.other.log, source default.other.shop, table default.other.u. Add CASCADE to drop all that it holds
DROP SCHEMA other CASCADE;
--> - schema default.other
--> - table default.other.u
--> - job t
--> - sink feed
--> - job default.other.u
--> - source default.other.shop
--> - table fed
--> - job fed
--> - job keyless
--> - sink default.other.log
--> loses all rows of table default.other.u
--> loses all rows of table fed
--> warning: drop cascades to sink feed

-- A sink cannot order text by a collation that metasrv lacks.
CREATE TABLE words (id int PRIMARY KEY, word text COLLATE "en-x-icu");
--> + table words
-->   + id integer not null
-->   + word text collate en-x-icu
-->   + constraint words_pkey primary key (id)
CREATE TABLE early (id int PRIMARY KEY, word text);
--> + table early
-->   + id integer not null
-->   + word text
-->   + constraint early_pkey primary key (id)
CREATE SINK bad INTO early AS SELECT id, word FROM words WHERE word < 'm';
--> Unsupported: sink bad: WHERE: metasrv cannot evaluate the operator < under collation "en-x-icu"
CREATE SINK bad INTO early AS SELECT id, greatest(word, 'm') FROM words;
--> Unsupported: sink bad: column word of table early: metasrv cannot evaluate GREATEST under collation "en-x-icu"
