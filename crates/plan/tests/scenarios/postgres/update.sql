-- UPDATE with expressions of the row alone.
CREATE TABLE t (id int PRIMARY KEY, old text, new bigint DEFAULT 7, n int GENERATED ALWAYS AS IDENTITY);
--> + table t
-->   + id integer not null
-->   + old text
-->   + new bigint default 7
-->   + n integer not null default nextval('public.t_n_seq'::regclass) identity Always
-->   + constraint t_pkey primary key (id)
--> + sequence t_n_seq
-->   + integer from 1 by 1 in 1..=2147483647 owned
UPDATE t SET new = old::bigint + 1, old = NULL WHERE id > 3 AND old IS NOT NULL;
--> table t
--> 1 region(s) of t: version 2; new = old::bigint + 1; old = NULL; where (id > 3) AND (old IS NOT NULL)
--> loses the former values of column new of table t
--> loses the former values of column old of table t
UPDATE t SET new = DEFAULT, old = DEFAULT;
--> table t
--> 1 region(s) of t: version 3; new = 7; old = NULL
--> loses the former values of column new of table t
--> loses the former values of column old of table t
UPDATE t SET new = 1, new = 2;
--> Invalid: UPDATE t assigns column new more than once
UPDATE t SET missing = 1;
--> NotFound: column missing of table t does not exist
UPDATE t SET new = old;
--> Invalid: cannot update column new of table t: type bigint is needed, but the expression is of type text; add a cast
UPDATE t SET new = 'x';
--> Invalid: cannot update column new of table t: invalid input syntax for type bigint: "x"
UPDATE t SET new = 1 WHERE id;
--> Invalid: WHERE: type boolean is needed, but the expression is of type integer; add a cast
UPDATE t SET n = 1;
--> Invalid: cannot update column n of table t: it is GENERATED ALWAYS
UPDATE t SET new = sum(id);
--> Invalid: cannot update column new of table t: sum() works on many rows, and is not allowed here
UPDATE missing SET a = 1;
--> NotFound: table missing does not exist
