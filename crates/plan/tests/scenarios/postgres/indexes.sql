CREATE TABLE t (a int PRIMARY KEY, s varchar(20), tags text[], doc jsonb, raw json, at timestamptz);
--> + table t
-->   + a integer not null
-->   + s character varying(20)
-->   + tags text[]
-->   + doc jsonb
-->   + raw json
-->   + at timestamp with time zone
-->   + constraint t_pkey primary key (a)
CREATE UNIQUE INDEX whole ON t (s COLLATE "C" varchar_pattern_ops DESC NULLS LAST, a) INCLUDE (raw) NULLS NOT DISTINCT WITH (fillfactor = 70) WHERE a > 0;
--> table t
-->   + unique index whole btree (s collate C varchar_pattern_ops desc nulls last, a) include (raw) where a > 0
--> 1 region(s) of t: version 2
CREATE INDEX defaults ON t (a int4_ops ASC NULLS LAST, (s COLLATE "default"));
--> table t
-->   + index defaults btree (a, s)
--> 1 region(s) of t: version 3
CREATE INDEX ON t USING gin (tags, doc jsonb_path_ops);
--> table t
-->   + index t_tags_doc_idx gin (tags, doc jsonb_path_ops)
--> 1 region(s) of t: version 4
CREATE INDEX ON t USING hash (s);
--> table t
-->   + index t_s_idx hash (s)
--> 1 region(s) of t: version 5
CREATE INDEX ON t USING brin (at) WITH (pages_per_range = 4);
--> table t
-->   + index t_at_idx brin (at)
--> 1 region(s) of t: version 6
CREATE INDEX ON t ((doc ->> 'name'));
--> table t
-->   + index t_expr_idx btree (doc ->> 'name')
--> 1 region(s) of t: version 7

CREATE INDEX whole ON t (a);
--> AlreadyExists: whole already exists, as an index of table t
CREATE INDEX IF NOT EXISTS t ON t (a);
--> warning: t already exists, as a table, skipping
CREATE INDEX IF NOT EXISTS whole ON t (missing);
--> NotFound: index whole: column missing of table t does not exist
CREATE INDEX ON whole (a);
--> Invalid: whole is no table: it is an index of table t
CREATE INDEX ON t (raw);
--> Invalid: an index of table t: type json has no default operator class for access method btree
CREATE INDEX ON t USING spgist (a);
--> Invalid: an index of table t: type integer has no default operator class for access method spgist
CREATE INDEX ON t (a text_pattern_ops);
--> Invalid: an index of table t: access method btree has no operator class text_pattern_ops for type integer
CREATE INDEX ON t (a COLLATE "C");
--> Invalid: an index of table t: type integer has no collation
CREATE UNIQUE INDEX ON t USING hash (a);
--> Invalid: an index of table t: access method hash does not support unique indexes
CREATE INDEX ON t USING hash (a, s);
--> Invalid: an index of table t: access method hash does not support several columns
CREATE INDEX ON t USING brin (a DESC);
--> Invalid: an index of table t: access method brin does not support DESC, NULLS FIRST and NULLS LAST
CREATE INDEX ON t (a) WHERE at < now();
--> Invalid: an index of table t: its expressions must be immutable, and not depend on the time, the time zone or chance
CREATE INDEX ON t (a) WHERE a;
--> Invalid: an index of table t: a condition must be of type boolean, not integer
CREATE INDEX ON t (a) WITH (fillfactor = 5);
--> Invalid: an index of table t: option fillfactor must be from 10 to 100
CREATE INDEX ON t (a) WITH (fastupdate = on);
--> Invalid: an index of table t: access method btree has no option fastupdate

-- A key and its index share one name.
ALTER INDEX t_pkey RENAME TO first;
--> table t
-->   - constraint t_pkey primary key (a)
-->   + constraint first primary key (a)
--> 1 region(s) of t: version 8
ALTER TABLE t RENAME CONSTRAINT first TO whole;
--> AlreadyExists: whole already exists, as an index of table t
ALTER TABLE whole RENAME TO entire;
--> table t
-->   - unique index whole btree (s collate C varchar_pattern_ops desc nulls last, a) include (raw) where a > 0
-->   + unique index entire btree (s collate C varchar_pattern_ops desc nulls last, a) include (raw) where a > 0
--> 1 region(s) of t: version 9
ALTER INDEX IF EXISTS whole RENAME TO other;
--> warning: index whole does not exist, skipping
DROP INDEX first CASCADE;
--> InUse: index first belongs to a key. Run: ALTER TABLE t DROP CONSTRAINT first
DROP INDEX IF EXISTS t;
--> Invalid: t is no index: it is a table
DROP INDEX IF EXISTS t_s_idx, t_s_idx, missing;
--> table t
-->   - index t_s_idx hash (s)
--> 1 region(s) of t: version 10
--> warning: index missing does not exist, skipping

-- An index becomes a key.
CREATE TABLE u (a int, b int);
--> + table u
-->   + a integer
-->   + b integer
CREATE UNIQUE INDEX u_a ON u (a);
--> table u
-->   + unique index u_a btree (a)
--> 1 region(s) of u: version 2
CREATE UNIQUE INDEX u_b ON u (b DESC);
--> table u
-->   + unique index u_b btree (b desc)
--> 1 region(s) of u: version 3
CREATE TABLE v (a int REFERENCES u (a));
--> + table v
-->   + a integer
-->   + constraint v_a_fkey (a) references u (a)
ALTER TABLE u ADD UNIQUE USING INDEX u_b;
--> Invalid: index u_b cannot become a key: that takes a unique B-tree on plain columns in their default order, with no WHERE
ALTER TABLE u ADD UNIQUE USING INDEX entire;
--> Invalid: index entire belongs to a constraint, or to another table
ALTER TABLE u ADD CONSTRAINT u_key PRIMARY KEY USING INDEX u_a;
--> table u
-->   - a integer
-->   - unique index u_a btree (a)
-->   + a integer not null
-->   + constraint u_key primary key (a)
--> 1 region(s) of u: version 4
ALTER TABLE u DROP CONSTRAINT u_key;
--> InUse: cannot drop constraint u_key of table u: it is needed by constraint v_a_fkey of table v. Add CASCADE to drop that too

-- An index cannot depend on the session's time zone or styles.
CREATE TABLE z (at timestamptz, day date, s text);
--> + table z
-->   + at timestamp with time zone
-->   + day date
-->   + s text
CREATE INDEX ON z ((at::date));
--> Invalid: an index of table z: its expressions must be immutable, and not depend on the time, the time zone or chance
CREATE INDEX ON z (date_trunc('day', at));
--> Invalid: an index of table z: its expressions must be immutable, and not depend on the time, the time zone or chance
CREATE INDEX ON z (extract(year FROM at));
--> Invalid: an index of table z: its expressions must be immutable, and not depend on the time, the time zone or chance
CREATE INDEX ON z ((day::text));
--> Invalid: an index of table z: its expressions must be immutable, and not depend on the time, the time zone or chance
CREATE INDEX ON z ((s::timestamp));
--> Invalid: an index of table z: its expressions must be immutable, and not depend on the time, the time zone or chance
CREATE INDEX ON z USING gin (to_tsvector(s));
--> Invalid: an index of table z: its expressions must be immutable, and not depend on the time, the time zone or chance
CREATE INDEX ON z (s) WHERE at < day;
--> Invalid: an index of table z: its expressions must be immutable, and not depend on the time, the time zone or chance
CREATE INDEX ON z (((at AT TIME ZONE 'UTC')::date), extract(year FROM day), (s::int)) WHERE at > '2020-01-01'::timestamptz;
--> table z
-->   + index z_timezone_extract_s_idx btree ((at AT TIME ZONE 'UTC')::date, EXTRACT(year FROM day), s::integer) where at > '2020-01-01'::timestamp with time zone
--> 1 region(s) of z: version 2
CREATE INDEX ON z USING gin (to_tsvector('english', s));
--> table z
-->   + index z_to_tsvector_idx gin (to_tsvector('english', s))
--> 1 region(s) of z: version 3
