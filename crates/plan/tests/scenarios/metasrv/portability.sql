-- What only PostgreSQL compares rightly is refused on another engine.
CREATE TABLE bad (s text COLLATE ignoring_case);
--> Unsupported: table bad: the unknown collation ignoring_case needs PostgreSQL regions, and node 1 has another engine
CREATE TABLE bad (s text COLLATE "und-u-ks-level2-x-icu");
--> Unsupported: table bad: the unknown collation "und-u-ks-level2-x-icu" needs PostgreSQL regions, and node 2 has another engine
CREATE TABLE bad (r numrange PRIMARY KEY);
--> Unsupported: table bad: a unique key of type numrange needs PostgreSQL regions, and node 1 has another engine
CREATE TABLE bad (v tsvector[] UNIQUE);
--> Unsupported: table bad: a unique key of type tsvector needs PostgreSQL regions, and node 2 has another engine
CREATE TABLE t (r daterange PRIMARY KEY, s text COLLATE "de-AT-x-icu", e text COLLATE "en_US.utf8", v tsvector, u uuid);
--> + table t
-->   + r daterange not null
-->   + s text collate de-AT-x-icu
-->   + e text collate en_US.utf8
-->   + v tsvector
-->   + u uuid
-->   + constraint t_pkey primary key (r)
CREATE UNIQUE INDEX ON t (v);
--> Unsupported: table t: a unique key of type tsvector needs PostgreSQL regions, and node 1 has another engine
CREATE UNIQUE INDEX ON t (s folded_ops);
--> Unsupported: table t: a unique index with the operator class folded_ops needs PostgreSQL regions, and node 1 has another engine
CREATE UNIQUE INDEX ON t (s bpchar_ops);
--> Unsupported: table t: a unique index with the operator class bpchar_ops needs PostgreSQL regions, and node 1 has another engine
ALTER TABLE t ALTER r TYPE numrange USING NULL;
--> Unsupported: table t: a unique key of type numrange needs PostgreSQL regions, and node 1 has another engine

-- An index that is not unique changes no result. These two need an extension on PostgreSQL.
CREATE INDEX ON t USING gin (u, v);
--> table t
-->   + index t_u_v_idx gin (u, v)
--> 1 region(s) of t: version 2
--> warning: index t_u_v_idx: every PostgreSQL shard must have the extension btree_gin
CREATE INDEX ON t USING gist (u, r);
--> table t
-->   + index t_u_r_idx gist (u, r)
--> 1 region(s) of t: version 3
--> warning: index t_u_r_idx: every PostgreSQL shard must have the extension btree_gist
