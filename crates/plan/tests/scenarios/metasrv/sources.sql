-- At every source, orders is (id bigint PRIMARY KEY, total numeric, note text, count integer).
CREATE SOURCE shop WITH (connector = 'postgres', url = 'postgres://app@db/shop', password_secret = 'shop');
--> + source shop
-->   + postgres://app@db/shop secret shop
CREATE SOURCE IF NOT EXISTS shop WITH (connector = 'postgres', url = 'postgres://other');
--> warning: source shop already exists, skipping
CREATE TABLE shop (id int);
--> AlreadyExists: shop already exists, as a source
CREATE TYPE mood AS ENUM ('sad');
--> + type mood
-->   + ["sad"]
CREATE TABLE orders (id bigint, total numeric, note mood) FROM shop TABLE 'orders' PARTITION BY HASH (id) PARTITIONS 2;
--> + table orders
-->   + id bigint not null
-->   + total numeric
-->   + note public.mood
-->   + constraint orders_pkey primary key (id)
-->   + PARTITION BY HASH (id) PARTITIONS 2
--> + job orders
-->   + read public.orders at postgres://app@db/shop secret shop snapshots 1
-->   + materialize orders
CREATE TABLE follows (*) FROM shop TABLE 'public.follows' WITH (relation = true) PARTITION BY HASH (fan) PARTITIONS 2;
--> + table follows
-->   + fan integer not null
-->   + idol integer not null
-->   + constraint follows_pkey primary key (fan, idol)
-->   + PARTITION BY HASH (fan) PARTITIONS 2
--> + job follows
-->   + read public.follows at postgres://app@db/shop secret shop as edges snapshots 1
-->   + materialize follows
CREATE TABLE bad (*) FROM absent TABLE 'orders';
--> NotFound: source absent does not exist
CREATE TABLE bad (*) FROM orders TABLE 'orders';
--> Invalid: orders is no source: it is a table
CREATE UNLOGGED TABLE bad (*) FROM shop TABLE 'orders';
--> Invalid: table bad is fed by a source, which sends each change once, so it cannot skip_wal
CREATE TABLE bad (*) FROM shop TABLE 'orders' PARTITION BY HASH (total) PARTITIONS 2;
--> Invalid: the primary key of table bad: a unique key of a partitioned table must contain the partition columns. Add total to it
CREATE TABLE bad (id int) FROM shop TABLE 'orders';
--> Invalid: column id of table bad is integer, which cannot hold the source's bigint. Use that type
CREATE TABLE bad (id bigint, absent text) FROM shop TABLE 'orders';
--> NotFound: column absent of table bad is not in public.orders at the source. Add it there first
CREATE TABLE bad (total numeric) FROM shop TABLE 'orders';
--> Invalid: table bad must have the key of public.orders at the source: PRIMARY KEY (id)
CREATE TABLE bad (id bigint, total numeric PRIMARY KEY) FROM shop TABLE 'orders';
--> Invalid: table bad must have the key of public.orders at the source: PRIMARY KEY (id)
CREATE TABLE bad (id bigint, note text UNIQUE) FROM shop TABLE 'orders';
--> Invalid: table bad is written by source shop, so only its primary key can be unique. Make bad_note_key a plain index

-- What a reader follows.
ALTER TABLE orders ADD count bigint;
--> table orders
-->   + count bigint
--> job orders
-->   - read public.orders at postgres://app@db/shop secret shop snapshots 1
-->   + read public.orders at postgres://app@db/shop secret shop snapshots 2
--> 2 region(s) of orders: version 2
ALTER TABLE orders DROP total;
--> table orders
-->   - total numeric
--> job orders
--> 2 region(s) of orders: version 3
--> loses all values of column total of table orders
CREATE INDEX ON orders (count);
--> table orders
-->   + index orders_count_idx btree (count)
--> job orders
--> 2 region(s) of orders: version 4
ALTER TABLE orders ALTER count SET DEFAULT 0;
--> table orders
-->   - count bigint
-->   + count bigint default 0
--> job orders
--> 2 region(s) of orders: version 5
ALTER TYPE mood ADD VALUE 'glad';
--> type mood
-->   - ["sad"]
-->   + ["sad", "glad"]
--> table orders
--> job orders
--> 2 region(s) of orders: version 6
ALTER TABLE orders RENAME TO sales;
--> table orders becomes table sales
--> job orders becomes job sales
-->   - materialize orders
-->   + materialize sales
--> 2 region(s) of sales: version 7
COMMENT ON TABLE sales IS 'no actor reads this';
--> table sales
-->   + comment no actor reads this

-- What it cannot follow.
INSERT INTO sales VALUES (1);
--> InUse: cannot insert into table sales: source shop feeds it. Change the rows at the source, or first run: ALTER TABLE sales DROP CONNECTOR
TRUNCATE sales;
--> InUse: cannot truncate table sales: source shop feeds it. Change the rows at the source, or first run: ALTER TABLE sales DROP CONNECTOR
ALTER TABLE sales ADD absent text;
--> NotFound: column absent of table sales is not in public.orders at the source. Add it there first
ALTER TABLE sales ADD total int;
--> Invalid: column total of table sales is integer, which cannot hold the source's numeric. Use that type
ALTER TABLE sales ADD total numeric NOT NULL DEFAULT 0;
--> Invalid: column total of table sales has no values until it is backfilled. Add it nullable, and SET NOT NULL later
ALTER TABLE sales RENAME count TO amount;
--> InUse: cannot rename column count of table sales: source shop feeds it. Drop the column, and add it again as the source has it
ALTER TABLE sales ALTER count TYPE text;
--> table sales
-->   - count bigint default 0
-->   + count text default 0
--> job sales
-->   - read public.orders at postgres://app@db/shop secret shop snapshots 2
-->   + read public.orders at postgres://app@db/shop secret shop snapshots 3
--> 2 region(s) of sales: version 8
ALTER TABLE sales DROP CONSTRAINT orders_pkey;
--> InUse: cannot change the primary key of table sales: source shop feeds the table by it. First run: ALTER TABLE sales DROP CONNECTOR
CREATE UNIQUE INDEX ON sales (id, count);
--> Invalid: table sales is written by source shop, so only its primary key can be unique. Make sales_id_count_idx a plain index
ALTER TYPE mood RENAME VALUE 'sad' TO 'blue';
--> InUse: cannot change the type of column note of table sales: source shop feeds it. Drop the column, and add it again as the source has it

ALTER SOURCE shop SET (url = 'postgres://app@old/shop');
--> NotFound: column note of table sales is not in public.orders at the source. Add it there first
ALTER SOURCE shop SET (url = 'postgres://app@new/shop');
--> source shop
-->   - postgres://app@db/shop secret shop
-->   + postgres://app@new/shop secret shop
--> job sales
-->   - read public.orders at postgres://app@db/shop secret shop snapshots 3
-->   + read public.orders at postgres://app@new/shop secret shop snapshots 3
--> job follows
-->   - read public.follows at postgres://app@db/shop secret shop as edges snapshots 1
-->   + read public.follows at postgres://app@new/shop secret shop as edges snapshots 1
ALTER SOURCE shop SET (url = 'postgres://app@new/shop');
ALTER SOURCE IF EXISTS absent RESET (password_secret);
--> warning: source absent does not exist, skipping
ALTER TABLE sales DROP CONNECTOR;
--> job sales
-->   - read public.orders at postgres://app@new/shop secret shop snapshots 3
ALTER TABLE sales DROP CONNECTOR;
--> Invalid: table sales has no connector to drop: no source feeds it
TRUNCATE sales;
--> table sales
--> job sales
--> 2 region(s) of sales: version 9; truncate
--> loses all rows of table sales
ALTER SOURCE shop RESET (password_secret);
--> source shop
-->   - postgres://app@new/shop secret shop
-->   + postgres://app@new/shop
--> job follows
-->   - read public.follows at postgres://app@new/shop secret shop as edges snapshots 1
-->   + read public.follows at postgres://app@new/shop as edges snapshots 1
DROP TABLE shop;
--> Invalid: shop is no table: it is a source
DROP SOURCE shop;
--> InUse: cannot drop source shop: it is needed by table follows. Add CASCADE to drop that too
DROP SOURCE shop CASCADE;
--> - source shop
--> - table follows
--> - job follows
--> loses all rows of table follows
--> warning: drop cascades to table follows
DROP SOURCE IF EXISTS shop;
--> warning: source shop does not exist, skipping
