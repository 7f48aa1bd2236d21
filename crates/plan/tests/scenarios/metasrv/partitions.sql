CREATE TABLE h (id int PRIMARY KEY, a int) PARTITION BY HASH (id) PARTITIONS 4;
--> + table h
-->   + id integer not null
-->   + a integer
-->   + constraint h_pkey primary key (id)
-->   + PARTITION BY HASH (id) PARTITIONS 4
CREATE TABLE r (a int, b text) PARTITION ON COLUMNS (a) (a < 10, a >= 10 AND a < 20, a >= 20);
--> + table r
-->   + a integer
-->   + b text
-->   + PARTITION ON COLUMNS (a) (a < 10, (a >= 10) AND (a < 20), a >= 20)
CREATE TABLE bad (a int) PARTITION ON COLUMNS (a) (a < 10, a > 10);
--> Invalid: the partitions of table bad: the partitions leave a gap: none holds a >= 10 AND a <= 10
CREATE TABLE bad (a int) PARTITION ON COLUMNS (a) (a < 10, a >= 5);
--> Invalid: the partitions of table bad: partitions 1 and 2 overlap: both hold a >= 5 AND a < 10
CREATE TABLE bad (a int) PARTITION BY HASH (b) PARTITIONS 2;
--> NotFound: column b of table bad does not exist

-- Rows go only to their own regions.
INSERT INTO r VALUES (25, 'c'), (1, 'a'), (2, 'b');
--> table r
--> 1 region(s) of r: version 2; insert (1, a); insert (2, b)
--> 1 region(s) of r: version 2; insert (25, c)
--> 1 region(s) of r: version 2

-- Equal keys must meet in one region.
CREATE TABLE bad (id int PRIMARY KEY, a int) PARTITION BY HASH (a) PARTITIONS 2;
--> Invalid: the primary key of table bad: a unique key of a partitioned table must contain the partition columns. Add a to it
CREATE UNIQUE INDEX ON h (a) INCLUDE (id);
--> Invalid: an index of table h: a unique key of a partitioned table must contain the partition columns. Add id to it
ALTER TABLE h ADD UNIQUE (a, id);
--> table h
-->   + constraint h_a_id_key unique (a, id)
--> 4 region(s) of h: version 2

-- No change may move a row.
ALTER TABLE h DROP id;
--> InUse: cannot drop column id of table h: the table is partitioned on it
ALTER TABLE h ALTER id TYPE text;
--> Invalid: column id of table h: the table is partitioned on it, and this change from integer to text could move rows
ALTER TABLE h ALTER id TYPE bigint USING id + 1;
--> Invalid: column id of table h: the table is partitioned on it, and this change from integer to bigint could move rows
ALTER TABLE h ALTER id TYPE bigint;
--> table h
-->   - id integer not null
-->   + id bigint not null
--> 4 region(s) of h: version 3
ALTER TABLE r RENAME a TO n;
--> table r
-->   - a integer
-->   - PARTITION ON COLUMNS (a) (a < 10, (a >= 10) AND (a < 20), a >= 20)
-->   + n integer
-->   + PARTITION ON COLUMNS (n) (n < 10, (n >= 10) AND (n < 20), n >= 20)
--> 3 region(s) of r: version 3
CREATE TYPE e AS ENUM ('a');
--> + type e
-->   + ["a"]
CREATE TABLE by_label (e e) PARTITION BY HASH (e) PARTITIONS 2;
--> + table by_label
-->   + e public.e
-->   + PARTITION BY HASH (e) PARTITIONS 2
ALTER TYPE e RENAME VALUE 'a' TO 'b';
--> InUse: cannot rename a label of type e: rows are routed by the label in column e of table by_label
