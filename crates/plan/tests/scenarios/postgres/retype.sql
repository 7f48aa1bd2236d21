CREATE TABLE t (a text DEFAULT '1', b int DEFAULT '2', c varchar(5) DEFAULT 'x', d numeric(8,3), e text COLLATE "C");
--> + table t
-->   + a text default '1'
-->   + b integer default '2'
-->   + c character varying(5) default 'x'
-->   + d numeric(8,3)
-->   + e text collate C
ALTER TABLE t ALTER a TYPE int;
--> Invalid: column a of table t: text cannot be cast automatically to integer. You may need to add: USING a::integer
ALTER TABLE t ALTER a TYPE int USING a::int;
--> Invalid: column a of table t: its default cannot be cast automatically to integer. Drop the default, and set it again
ALTER TABLE t ALTER a TYPE int USING a::int, ALTER a DROP DEFAULT;
--> table t
-->   - a text default '1'
-->   + a integer
--> 1 region(s) of t: version 2; a = a::integer
--> loses the exact values of column a of table t, converted from text to integer
ALTER TABLE t ALTER a TYPE int USING missing;
--> Invalid: column a of table t: column missing does not exist
ALTER TABLE t ALTER a TYPE int USING a + 1;
--> table t
--> 1 region(s) of t: version 3; a = a + 1
--> loses the exact values of column a of table t, converted from integer to integer
ALTER TABLE t ALTER b TYPE bigint, ALTER c TYPE text, ALTER e TYPE varchar(9);
--> table t
-->   - b integer default '2'
-->   - c character varying(5) default 'x'
-->   - e text collate C
-->   + b bigint default '2'::integer
-->   + c text default 'x'::character varying
-->   + e character varying(9)
--> 1 region(s) of t: version 4
ALTER TABLE t ALTER d TYPE numeric(8,1);
--> table t
-->   - d numeric(8,3)
-->   + d numeric(8,1)
--> 1 region(s) of t: version 5
--> loses the exact values of column d of table t, converted from numeric(8,3) to numeric(8,1)

-- Checks and indexes must still make sense, with their literals of the type that they had.
CREATE TABLE u (a int CHECK (a > 0), b text CHECK (b <> '0'), c varchar(5) CHECK (c <> '0'), d numeric CHECK (d > 0), e text, f text);
--> + table u
-->   + a integer
-->   + b text
-->   + c character varying(5)
-->   + d numeric
-->   + e text
-->   + f text
-->   + constraint u_a_check check a > 0
-->   + constraint u_b_check check b <> '0'
-->   + constraint u_c_check check c <> '0'
-->   + constraint u_d_check check d > 0
CREATE INDEX ON u (e text_pattern_ops);
--> table u
-->   + index u_e_idx btree (e text_pattern_ops)
--> 1 region(s) of u: version 2
CREATE INDEX ON u (f);
--> table u
-->   + index u_f_idx btree (f)
--> 1 region(s) of u: version 3
ALTER TABLE u ALTER a TYPE text;
--> Invalid: constraint u_a_check of table u: operator does not exist: text > integer; add a cast
ALTER TABLE u ALTER b TYPE int USING b::int;
--> Invalid: constraint u_b_check of table u: operator does not exist: integer <> text; add a cast
ALTER TABLE u ALTER c TYPE int USING c::int;
--> table u
-->   - c character varying(5)
-->   - constraint u_c_check check c <> '0'
-->   + c integer
-->   + constraint u_c_check check c::text <> '0'::text
--> 1 region(s) of u: version 4; c = c::integer
--> loses the exact values of column c of table u, converted from character varying(5) to integer
ALTER TABLE u ALTER d TYPE int;
--> table u
-->   - d numeric
-->   - constraint u_d_check check d > 0
-->   + d integer
-->   + constraint u_d_check check d > 0::numeric
--> 1 region(s) of u: version 5
--> loses the exact values of column d of table u, converted from numeric to integer
ALTER TABLE u ALTER e TYPE int USING e::int;
--> Invalid: index u_e_idx: access method btree has no operator class text_pattern_ops for type integer
ALTER TABLE u ALTER f TYPE json USING f::json;
--> Invalid: index u_f_idx: type json has no default operator class for access method btree
