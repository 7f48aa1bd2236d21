-- The identity is a bigint because PostgreSQL 15 makes every copied identity's sequence one; metasrv keeps the type.
CREATE TABLE t (id serial PRIMARY KEY, n bigint GENERATED ALWAYS AS IDENTITY (START 7), s text COLLATE "C" DEFAULT 'x' CHECK (s <> ''), parent int REFERENCES t);
--> + table t
-->   + id integer not null default nextval('public.t_id_seq'::regclass)
-->   + n bigint not null default nextval('public.t_n_seq'::regclass) identity Always
-->   + s text collate C default 'x'
-->   + parent integer
-->   + constraint t_s_check check s <> ''
-->   + constraint t_pkey primary key (id)
-->   + constraint t_parent_fkey (parent) references t (id)
--> + sequence t_id_seq
-->   + integer from 1 by 1 in 1..=2147483647 owned
--> + sequence t_n_seq
-->   + bigint from 7 by 1 in 1..=9223372036854775807 owned
CREATE INDEX by_text ON t (lower(s)) WHERE n > 0;
--> table t
-->   + index by_text btree (lower(s)) where n > 0
--> 1 region(s) of t: version 2
ALTER TABLE t ADD UNIQUE (s);
--> table t
-->   + constraint t_s_key unique (s)
--> 1 region(s) of t: version 3
COMMENT ON COLUMN t.s IS 'column';
--> table t
-->   - s text collate C default 'x'
-->   + s text collate C default 'x' comment column
COMMENT ON CONSTRAINT t_s_check ON t IS 'check';
--> table t
-->   - constraint t_s_check check s <> ''
-->   + constraint t_s_check check s <> '' comment check
COMMENT ON CONSTRAINT t_pkey ON t IS 'key';
--> table t
-->   - constraint t_pkey primary key (id)
-->   + constraint t_pkey primary key (id) comment key
COMMENT ON INDEX t_pkey IS 'its index';
--> table t
-->   - constraint t_pkey primary key (id) comment key
-->   + constraint t_pkey primary key (id) comment key index comment its index
COMMENT ON INDEX by_text IS 'index';
--> table t
-->   - index by_text btree (lower(s)) where n > 0
-->   + index by_text btree (lower(s)) where n > 0 comment index

CREATE TABLE plain (first int, LIKE t, last int, UNIQUE (s));
--> + table plain
-->   + first integer
-->   + id integer not null
-->   + n bigint not null
-->   + s text collate C
-->   + parent integer
-->   + last integer
-->   + constraint plain_s_key unique (s)
CREATE TABLE whole (LIKE t INCLUDING ALL, UNIQUE (s));
--> + table whole
-->   + id integer not null default nextval('public.t_id_seq'::regclass)
-->   + n bigint not null default nextval('public.whole_n_seq'::regclass) identity Always
-->   + s text collate C default 'x' comment column
-->   + parent integer
-->   + constraint whole_s_key unique (s)
-->   + constraint t_s_check check s <> '' comment check
-->   + constraint whole_pkey primary key (id) index comment its index
-->   + constraint whole_s_key1 unique (s)
-->   + index whole_lower_idx btree (lower(s)) where n > 0 comment index
--> + sequence whole_n_seq
-->   + bigint from 7 by 1 in 1..=9223372036854775807 owned
CREATE TABLE most (LIKE t INCLUDING ALL EXCLUDING INDEXES EXCLUDING COMMENTS);
--> + table most
-->   + id integer not null default nextval('public.t_id_seq'::regclass)
-->   + n bigint not null default nextval('public.most_n_seq'::regclass) identity Always
-->   + s text collate C default 'x'
-->   + parent integer
-->   + constraint t_s_check check s <> ''
--> + sequence most_n_seq
-->   + bigint from 7 by 1 in 1..=9223372036854775807 owned

CREATE TABLE bad (LIKE bad);
--> NotFound: table bad does not exist
CREATE TABLE bad (id int, LIKE t);
--> Invalid: column id of table bad is specified more than once
CREATE TABLE bad (a int PRIMARY KEY, LIKE t INCLUDING INDEXES);
--> Invalid: the primary key of table bad: a table can have only one primary key
