-- A check is named for its one column. Checks are named before keys, and a clash is numbered.
CREATE TABLE t (a int CHECK (a > 0) CHECK (a < 9), b int CHECK (a < b), CHECK (true), UNIQUE (a) INCLUDE (b), CONSTRAINT t_b_key CHECK (b > 0), UNIQUE (b));
--> + table t
-->   + a integer
-->   + b integer
-->   + constraint t_a_check check a > 0
-->   + constraint t_a_check1 check a < 9
-->   + constraint t_check check a < b
-->   + constraint t_check1 check true
-->   + constraint t_b_key check b > 0
-->   + constraint t_a_b_key unique (a)
-->   + constraint t_b_key1 unique (b)

-- Duplicate keys merge within CREATE TABLE, and the survivor takes the other's name. ALTER TABLE merges only within a column.
CREATE TABLE m (a int CONSTRAINT named UNIQUE, b int UNIQUE, PRIMARY KEY (a), UNIQUE (b), UNIQUE NULLS NOT DISTINCT (b));
--> + table m
-->   + a integer not null
-->   + b integer
-->   + constraint named primary key (a)
-->   + constraint m_b_key unique (b)
-->   + constraint m_b_key1 unique (b)
ALTER TABLE m ADD UNIQUE (a), ADD UNIQUE (a), ADD c int UNIQUE UNIQUE;
--> table m
-->   + c integer
-->   + constraint m_c_key unique (c)
-->   + constraint m_a_key unique (a)
-->   + constraint m_a_key1 unique (a)
--> 1 region(s) of m: version 2

-- A generated name avoids the constraints and relations of other tables.
CREATE TABLE u_a (b int CHECK (b > 0), c serial, CONSTRAINT u_pkey CHECK (true));
--> + table u_a
-->   + b integer
-->   + c integer not null default nextval('public.u_a_c_seq'::regclass)
-->   + constraint u_a_b_check check b > 0
-->   + constraint u_pkey check true
--> + sequence u_a_c_seq
-->   + integer from 1 by 1 in 1..=2147483647 owned
CREATE TABLE u (a_b int CHECK (a_b > 0), a_c serial PRIMARY KEY);
--> + table u
-->   + a_b integer
-->   + a_c integer not null default nextval('public.u_a_c_seq1'::regclass)
-->   + constraint u_a_b_check1 check a_b > 0
-->   + constraint u_pkey1 primary key (a_c)
--> + sequence u_a_c_seq1
-->   + integer from 1 by 1 in 1..=2147483647 owned
ALTER TABLE u DROP CONSTRAINT u_a_b_check1, ADD CHECK (a_b > 1);
--> table u
-->   - constraint u_a_b_check1 check a_b > 0
-->   + constraint u_a_b_check1 check a_b > 1
--> 1 region(s) of u: version 2

-- The longer part is cut first, and never inside a character.
CREATE TABLE a_table_whose_name_is_long_enough_to_be_cut_in_generated_names (
  and_a_column_whose_name_is_not_much_shorter serial PRIMARY KEY, b int UNIQUE CHECK (b > 0) CHECK (b > 1));
--> + table a_table_whose_name_is_long_enough_to_be_cut_in_generated_names
-->   + and_a_column_whose_name_is_not_much_shorter integer not null default nextval('public.a_table_whose_name_is_long_en_and_a_column_whose_name_is_no_seq'::regclass)
-->   + b integer
-->   + constraint a_table_whose_name_is_long_enough_to_be_cut_in_generate_b_check check b > 0
-->   + constraint a_table_whose_name_is_long_enough_to_be_cut_in_generat_b_check1 check b > 1
-->   + constraint a_table_whose_name_is_long_enough_to_be_cut_in_generated_n_pkey primary key (and_a_column_whose_name_is_not_much_shorter)
-->   + constraint a_table_whose_name_is_long_enough_to_be_cut_in_generated__b_key unique (b)
--> + sequence a_table_whose_name_is_long_en_and_a_column_whose_name_is_no_seq
-->   + integer from 1 by 1 in 1..=2147483647 owned
CREATE TABLE "таблица_с_очень_длинным_именем" ("столбец_с_длинным_именем" int UNIQUE);
--> + table "таблица_с_очень_длинным_именем"
-->   + столбец_с_длинным_именем integer
-->   + constraint таблица_с_очень__столбец_с_длинн_key unique (столбец_с_длинным_именем)

-- Expressions lend the name of their function, column or type.
CREATE TABLE e (a int, s text, at timestamptz);
--> + table e
-->   + a integer
-->   + s text
-->   + at timestamp with time zone
CREATE INDEX ON e (a, a, (a + 1), (a + 2));
--> table e
-->   + index e_a_a1_expr_expr1_idx btree (a, a, a + 1, a + 2)
--> 1 region(s) of e: version 2
CREATE INDEX ON e (lower(s), (a::text), ((a + 1)::bigint));
--> table e
-->   + index e_lower_a_int8_idx btree (lower(s), a::text, (a + 1)::bigint)
--> 1 region(s) of e: version 3
CREATE INDEX ON e (coalesce(a, 0), (CASE WHEN a > 0 THEN 1 END), trim(s), (at AT TIME ZONE 'UTC'));
--> table e
-->   + index e_coalesce_case_btrim_timezone_idx btree (COALESCE(a, 0), CASE WHEN a > 0 THEN 1 END, TRIM(BOTH FROM s), at AT TIME ZONE 'UTC')
--> 1 region(s) of e: version 4
CREATE INDEX ON e ((a));
--> table e
-->   + index e_a_idx btree (a)
--> 1 region(s) of e: version 5
CREATE INDEX ON e (a);
--> table e
-->   + index e_a_idx1 btree (a)
--> 1 region(s) of e: version 6
