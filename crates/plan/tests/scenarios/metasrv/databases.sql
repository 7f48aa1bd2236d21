CREATE DATABASE shop;
--> + database shop
--> + schema shop.public
CREATE DATABASE shop;
--> AlreadyExists: database shop already exists
CREATE DATABASE IF NOT EXISTS shop;
--> warning: database shop already exists, skipping
COMMENT ON DATABASE shop IS 'a shop';
--> database shop
-->   + comment a shop
CREATE TABLE missing.public.t (a int);
--> NotFound: database missing does not exist. Create it with: CREATE DATABASE missing
CREATE TABLE shop.public.t (a int PRIMARY KEY);
--> + table shop.public.t
-->   + a integer not null
-->   + constraint t_pkey primary key (a)
CREATE TABLE t (a int REFERENCES shop.public.t);
--> Invalid: a foreign key of table t: table shop.public.t is in another database
CREATE SCHEMA shop.more;
--> + schema shop.more
DROP DATABASE shop;
--> InUse: cannot drop database shop: it holds schema shop.more, table shop.public.t. Add CASCADE to drop all that it holds
DROP DATABASE shop CASCADE;
--> - database shop
--> - schema shop.public
--> - table shop.public.t
--> - schema shop.more
--> loses all rows of table shop.public.t
DROP DATABASE IF EXISTS shop;
--> warning: database shop does not exist, skipping
DROP DATABASE "default";
--> Invalid: database default cannot be dropped. To empty it, drop its schemas with CASCADE
