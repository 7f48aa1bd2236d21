CREATE TABLE t (id serial PRIMARY KEY, name varchar(3) NOT NULL DEFAULT 'n/a', price numeric(4,1), at timestamptz);
--> + table t
-->   + id integer not null default nextval('public.t_id_seq'::regclass)
-->   + name character varying(3) not null default 'n/a'
-->   + price numeric(4,1)
-->   + at timestamp with time zone
-->   + constraint t_pkey primary key (id)
--> + sequence t_id_seq
-->   + integer from 1 by 1 in 1..=2147483647 owned
INSERT INTO t (price, at) VALUES (1.25, now()), (DEFAULT, '2020-02-29');
--> 1 region(s) of t: insert (1, n/a, 1.3, 2024-01-01 00:00:00+00); insert (2, n/a, NULL, 2020-02-29 00:00:00+00)
INSERT INTO t VALUES (nextval('t_id_seq') + 10, 'a');
--> 1 region(s) of t: insert (13, a, NULL, NULL)
INSERT INTO t DEFAULT VALUES;
--> 1 region(s) of t: insert (4, n/a, NULL, NULL)
INSERT INTO t VALUES (1) ON CONFLICT (id) DO NOTHING;
--> 1 region(s) of t: insert (1, n/a, NULL, NULL)
INSERT INTO t VALUES (1) ON CONFLICT (name) DO NOTHING;
--> Invalid: INSERT INTO t: no unique key has the ON CONFLICT columns
INSERT INTO t VALUES (20, 'ok'), (21, 'long');
--> Invalid: INSERT INTO t, row 2: column "name": value too long for type character varying(3)
INSERT INTO t VALUES (20, NULL);
--> Invalid: INSERT INTO t, row 1: column "name": null value violates NOT NULL
INSERT INTO t VALUES (20, 'a', 1, NULL, 'extra');
--> Invalid: INSERT INTO t: the numbers of its values, 5, and of its columns, 4, differ
INSERT INTO t (id, name) VALUES (20);
--> Invalid: INSERT INTO t: the numbers of its values, 1, and of its columns, 2, differ
INSERT INTO t (id, id) VALUES (20, 21);
--> Invalid: INSERT INTO t: column id is specified more than once
INSERT INTO t (missing) VALUES (1);
--> NotFound: INSERT INTO t: column missing of table t does not exist

CREATE TABLE i (id int GENERATED ALWAYS AS IDENTITY (MAXVALUE 2));
--> + table i
-->   + id integer not null default nextval('public.i_id_seq'::regclass) identity Always
--> + sequence i_id_seq
-->   + integer from 1 by 1 in 1..=2 owned
INSERT INTO i VALUES (7);
--> Invalid: INSERT INTO i, row 1: column "id": it is GENERATED ALWAYS; leave it out
INSERT INTO i OVERRIDING SYSTEM VALUE VALUES (7);
--> 1 region(s) of i: insert (7)
INSERT INTO i OVERRIDING USER VALUE VALUES (7);
--> 1 region(s) of i: insert (1)
INSERT INTO i VALUES (DEFAULT), (DEFAULT);
--> Invalid: sequence i_id_seq is used up. Widen or restart it with ALTER SEQUENCE
