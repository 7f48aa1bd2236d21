CREATE TABLE t (id int PRIMARY KEY, a int, b int) PARTITION BY HASH (id) PARTITIONS 4;
--> + table t
-->   + id integer not null
-->   + a integer
-->   + b integer
-->   + constraint t_pkey primary key (id)
-->   + PARTITION BY HASH (id) PARTITIONS 4
ALTER TABLE t PARTITION BY HASH (id) PARTITIONS 7;
--> table t
-->   - PARTITION BY HASH (id) PARTITIONS 4
-->   + PARTITION BY HASH (id) PARTITIONS 7
ALTER TABLE t PARTITION BY HASH (id) PARTITIONS 7;
ALTER TABLE t PARTITION ON COLUMNS (id) (id < 10, id >= 10);
--> table t
-->   - PARTITION BY HASH (id) PARTITIONS 7
-->   + PARTITION ON COLUMNS (id) (id < 10, id >= 10)
ALTER TABLE t PARTITION ON COLUMNS (id) (id < 10, id > 10);
--> Invalid: the partitions of table t: the partitions leave a gap: none holds id >= 10 AND id <= 10
ALTER TABLE t PARTITION BY HASH (a) PARTITIONS 2;
--> Invalid: index t_pkey: a unique key of a partitioned table must contain the partition columns. Add a to it
ALTER TABLE t PARTITION BY HASH (nothing) PARTITIONS 2;
--> NotFound: column nothing of table t does not exist

-- A unique index must hold under the new rule too.
CREATE TABLE u (a int, b int);
--> + table u
-->   + a integer
-->   + b integer
CREATE UNIQUE INDEX by_a ON u (a);
--> table u
-->   + unique index by_a btree (a)
--> 1 region(s) of u: version 2
ALTER TABLE u PARTITION BY HASH (b) PARTITIONS 2;
--> Invalid: index by_a: a unique key of a partitioned table must contain the partition columns. Add b to it
ALTER TABLE u PARTITION BY HASH (a) PARTITIONS 2;
--> table u
-->   + PARTITION BY HASH (a) PARTITIONS 2

CREATE TABLE guest (a int) WITH (on_physical_table = 'u');
--> + table guest
-->   + a integer
-->   + PARTITION BY HASH (a) PARTITIONS 2
-->   + on u
ALTER TABLE u PARTITION BY HASH (a) PARTITIONS 3;
--> Unsupported: table u cannot be repartitioned: it is the physical table of guest
ALTER TABLE guest PARTITION BY HASH (a) PARTITIONS 3;
--> Unsupported: table guest cannot be repartitioned: it lives in the regions of u
