-- A logical table takes the physical table's rule, so it needs the partition columns.
CREATE TABLE m (host varchar(20), ts timestamp TIME INDEX) PARTITION BY HASH (host) PARTITIONS 3;
--> + table m
-->   + host character varying(20)
-->   + ts timestamp without time zone not null
-->   + time index ts
-->   + PARTITION BY HASH (host) PARTITIONS 3
CREATE TABLE cpu (load real, host varchar(20)) WITH (on_physical_table = 'm');
--> + table cpu
-->   + load real
-->   + host character varying(20)
-->   + PARTITION BY HASH (host) PARTITIONS 3
-->   + on m
CREATE TABLE same (host varchar(20)) PARTITION BY HASH (host) PARTITIONS 3 WITH (ON_PHYSICAL_TABLE = public.M);
--> + table same
-->   + host character varying(20)
-->   + PARTITION BY HASH (host) PARTITIONS 3
-->   + on m
CREATE TABLE bad (host varchar(20)) PARTITION BY HASH (host) PARTITIONS 4 WITH (on_physical_table = 'm');
--> Invalid: table bad takes its partitions from table m. Leave out the PARTITION clause
CREATE TABLE bad (load real) WITH (on_physical_table = 'm');
--> Invalid: table bad needs column host character varying(20): table m is partitioned on it
CREATE TABLE bad (host text) WITH (on_physical_table = 'm');
--> Invalid: table bad needs column host character varying(20): table m is partitioned on it
CREATE TABLE bad (id int PRIMARY KEY, host varchar(20)) WITH (on_physical_table = 'm');
--> Invalid: the primary key of table bad: a unique key of a partitioned table must contain the partition columns. Add host to it
CREATE TABLE bad (host varchar(20)) WITH (on_physical_table = 'nothing');
--> NotFound: logical table bad: table nothing does not exist
CREATE TABLE bad (host varchar(20)) WITH (on_physical_table = 'bad');
--> NotFound: logical table bad: table bad does not exist
CREATE TABLE bad (host varchar(20)) WITH (on_physical_table = 'cpu');
--> Invalid: table bad cannot be on cpu, which is logical itself. Put it on m
CREATE TABLE bad (host varchar(20)) WITH (on_physical_table = 'elsewhere.public.m');
--> Invalid: bad cannot use elsewhere.public.m, which is in another database
CREATE TABLE bad (host varchar(20)) WITH (on_physical_table = 'm', skip_wal = true);
--> Invalid: table bad cannot skip_wal, because its physical table m does not
CREATE TABLE ordinary (LIKE cpu);
--> + table ordinary
-->   + load real
-->   + host character varying(20)

-- Neither side may change them. All else is each table's own.
ALTER TABLE m RENAME host TO machine;
--> InUse: cannot change column host of table m: its logical table cpu is partitioned on it too
ALTER TABLE m ALTER host TYPE text;
--> InUse: cannot change column host of table m: its logical table cpu is partitioned on it too
ALTER TABLE cpu RENAME host TO machine;
--> InUse: cannot change column host of table cpu: its physical table m is partitioned on it too
ALTER TABLE cpu ALTER host TYPE varchar(30);
--> InUse: cannot change column host of table cpu: its physical table m is partitioned on it too
ALTER TABLE cpu DROP host;
--> InUse: cannot drop column host of table cpu: the table is partitioned on it
ALTER TABLE cpu ADD core int, ALTER host SET NOT NULL;
--> table cpu
-->   - host character varying(20)
-->   + host character varying(20) not null
-->   + core integer
--> 3 region(s) of cpu: version 2
INSERT INTO cpu VALUES (0.5, 'a');
--> 1 region(s) of cpu: insert (0.5, a, NULL)
TRUNCATE m;
--> table m
--> 3 region(s) of m: version 2; truncate
--> loses all rows of table m

-- It follows the physical table's name.
CREATE SCHEMA store;
--> + schema default.store
ALTER TABLE m SET SCHEMA store;
--> table m becomes table default.store.m
--> table cpu
-->   - on m
-->   + on default.store.m
--> table same
-->   - on m
-->   + on default.store.m
--> 3 region(s) of default.store.m: version 3

-- Only a physical table has stream jobs.
CREATE SINK out FROM cpu WITH (connector = 'jsonl', path = 'out.jsonl');
--> Unsupported: sink "out": table cpu is logical, so no sink can read or write it. Use an ordinary table
CREATE SINK inward INTO cpu AS SELECT * FROM ordinary;
--> Unsupported: sink inward: table cpu is logical, so no sink can read or write it. Use an ordinary table
CREATE SINK out FROM store.m WITH (connector = 'jsonl', path = 'out.jsonl');
--> + job default.store.m
-->   + materialize default.store.m
--> + sink "out"
-->   + merge default.store.m
-->   + write 2 columns to out.jsonl
DROP SINK out;
--> - job default.store.m
--> - sink "out"
CREATE SOURCE shop WITH (connector = 'postgres', url = 'postgres://app@127.0.0.1/shop');
--> + source shop
-->   + postgres://app@127.0.0.1/shop
CREATE TABLE orders (*) FROM shop TABLE 'public.orders' WITH (on_physical_table = 'ordinary');
--> Unsupported: table orders is logical, so no source can feed it. Leave out on_physical_table
CREATE TABLE orders (*) FROM shop TABLE 'public.orders';
--> + table orders
-->   + id bigint not null
-->   + total numeric
-->   + note text
-->   + count integer
-->   + constraint orders_pkey primary key (id)
--> + job orders
-->   + read public.orders at postgres://app@127.0.0.1/shop snapshots 1
-->   + materialize orders
CREATE TABLE notes (body text) WITH (on_physical_table = 'orders');
--> + table notes
-->   + body text
-->   + on orders
DROP SOURCE shop CASCADE;
--> - source shop
--> - table orders
--> - job orders
--> - table notes
--> loses all rows of table orders
--> loses all rows of table notes
--> warning: drop cascades to table orders
--> warning: drop cascades to logical table notes

-- A physical table in use goes only with its logical tables.
DROP TABLE store.m;
--> InUse: cannot drop table default.store.m: it is the physical table of cpu, same. Drop those first
DROP TABLE store.m, same CASCADE;
--> InUse: cannot drop table default.store.m: it is the physical table of cpu. Drop those first
CREATE TABLE store.disk (host varchar(20) PRIMARY KEY) WITH (on_physical_table = 'store.m');
--> + table default.store.disk
-->   + host character varying(20) not null
-->   + constraint disk_pkey primary key (host)
-->   + PARTITION BY HASH (host) PARTITIONS 3
-->   + on default.store.m
CREATE TABLE mounts (host varchar(20) REFERENCES store.disk);
--> + table mounts
-->   + host character varying(20)
-->   + constraint mounts_host_fkey (host) references default.store.disk (host)
DROP SCHEMA store CASCADE;
--> - table default.store.m
--> - table cpu
--> - table same
--> - schema default.store
--> - table default.store.disk
--> table mounts
-->   - constraint mounts_host_fkey (host) references default.store.disk (host)
--> loses all rows of table default.store.m
--> loses all rows of table cpu
--> loses all rows of table same
--> loses all rows of table default.store.disk
--> warning: drop cascades to logical table cpu
--> warning: drop cascades to logical table same
--> warning: drop cascades to constraint mounts_host_fkey of table mounts

CREATE UNLOGGED TABLE fast (a int);
--> + table fast
-->   + a integer
-->   + skip_wal
CREATE TABLE quick (b int) WITH (on_physical_table = 'fast');
--> + table quick
-->   + b integer
-->   + skip_wal
-->   + on fast
--> warning: table quick takes skip_wal from table fast, so a crash may lose its rows
DROP TABLE fast, quick;
--> - table fast
--> - table quick
--> loses all rows of table fast
--> loses all rows of table quick

-- An enum that both are partitioned on may grow.
CREATE TYPE zone AS ENUM ('east');
--> + type zone
-->   + ["east"]
CREATE TABLE zones (z zone) PARTITION BY HASH (z) PARTITIONS 2;
--> + table zones
-->   + z public.zone
-->   + PARTITION BY HASH (z) PARTITIONS 2
CREATE TABLE alarms (z zone) WITH (on_physical_table = 'zones');
--> + table alarms
-->   + z public.zone
-->   + PARTITION BY HASH (z) PARTITIONS 2
-->   + on zones
ALTER TYPE zone ADD VALUE 'west';
--> type zone
-->   - ["east"]
-->   + ["east", "west"]
--> table zones
--> table alarms
--> 2 region(s) of zones: version 2
--> 2 region(s) of alarms: version 2
