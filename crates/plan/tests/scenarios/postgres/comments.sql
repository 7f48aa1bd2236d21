CREATE TYPE e AS ENUM ();
--> + type e
-->   + []
CREATE TABLE t (id serial PRIMARY KEY);
--> + table t
-->   + id integer not null default nextval('public.t_id_seq'::regclass)
-->   + constraint t_pkey primary key (id)
--> + sequence t_id_seq
-->   + integer from 1 by 1 in 1..=2147483647 owned
CREATE INDEX i ON t (id);
--> table t
-->   + index i btree (id)
--> 1 region(s) of t: version 2
COMMENT ON SCHEMA public IS 'schema';
--> schema default.public
-->   + comment schema
COMMENT ON TYPE e IS 'type';
--> type e
-->   + comment type
COMMENT ON TABLE t IS 'table';
--> table t
-->   + comment table
COMMENT ON COLUMN t.id IS 'it''s a column';
--> table t
-->   - id integer not null default nextval('public.t_id_seq'::regclass)
-->   + id integer not null default nextval('public.t_id_seq'::regclass) comment it's a column
COMMENT ON CONSTRAINT t_pkey ON t IS 'key';
--> table t
-->   - constraint t_pkey primary key (id)
-->   + constraint t_pkey primary key (id) comment key
COMMENT ON INDEX t_pkey IS 'its index';
--> table t
-->   - constraint t_pkey primary key (id) comment key
-->   + constraint t_pkey primary key (id) comment key index comment its index
COMMENT ON INDEX i IS 'index';
--> table t
-->   - index i btree (id)
-->   + index i btree (id) comment index
COMMENT ON SEQUENCE t_id_seq IS 'sequence';
--> sequence t_id_seq
-->   + comment sequence
COMMENT ON TABLE t IS '';
--> table t
-->   - comment table
COMMENT ON TYPE e IS NULL;
--> type e
-->   - comment type
COMMENT ON TABLE i IS 'wrong kind';
--> Invalid: i is no table: it is an index of table t
COMMENT ON COLUMN t.missing IS 'missing';
--> NotFound: column missing of table t does not exist
