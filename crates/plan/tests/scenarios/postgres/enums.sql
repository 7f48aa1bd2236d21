CREATE TYPE mood AS ENUM ('sad', 'ok');
--> + type mood
-->   + ["sad", "ok"]
CREATE TYPE bad AS ENUM ('a', 'a');
--> Invalid: type bad has label 'a' twice
CREATE TABLE mood (a int);
--> AlreadyExists: type mood already exists
CREATE TABLE bad (m mood DEFAULT 'glad');
--> Invalid: column m of table bad: its default: invalid input value for enum public.mood: "glad"
CREATE TABLE t (m mood DEFAULT 'ok' CHECK (m IN ('ok', 'sad')), ms mood[] DEFAULT '{ok,sad}', word text DEFAULT 'ok' CHECK (word <> 'ok'));
--> + table t
-->   + m public.mood default 'ok'
-->   + ms public.mood[] default '{ok,sad}'
-->   + word text default 'ok'
-->   + constraint t_m_check check m IN ('ok', 'sad')
-->   + constraint t_word_check check word <> 'ok'
CREATE INDEX ON t (word) WHERE m <> 'ok' AND 'ok' = ANY (ms);
--> table t
-->   + index t_word_idx btree (word) where (m <> 'ok') AND ('ok' = ANY (ms))
--> 1 region(s) of t: version 2
CREATE TYPE t AS ENUM ();
--> AlreadyExists: t already exists, as a table
ALTER TYPE mood ADD VALUE 'meh' BEFORE 'ok';
--> type mood
-->   - ["sad", "ok"]
-->   + ["sad", "meh", "ok"]
--> table t
--> 1 region(s) of t: version 3
ALTER TYPE mood ADD VALUE IF NOT EXISTS 'ok';
--> warning: type mood already has label 'ok', skipping
ALTER TYPE mood ADD VALUE 'glad' AFTER 'missing';
--> NotFound: type mood has no label 'missing'

-- Literals follow a label only where they stand for it.
ALTER TYPE mood RENAME VALUE 'ok' TO 'just fine';
--> type mood
-->   - ["sad", "meh", "ok"]
-->   + ["sad", "meh", "just fine"]
--> table t
-->   - m public.mood default 'ok'
-->   - ms public.mood[] default '{ok,sad}'
-->   - constraint t_m_check check m IN ('ok', 'sad')
-->   - index t_word_idx btree (word) where (m <> 'ok') AND ('ok' = ANY (ms))
-->   + m public.mood default 'just fine'
-->   + ms public.mood[] default '{"just fine",sad}'
-->   + constraint t_m_check check m IN ('just fine', 'sad')
-->   + index t_word_idx btree (word) where (m <> 'just fine') AND ('just fine' = ANY (ms))
--> 1 region(s) of t: version 4
ALTER TYPE mood RENAME VALUE 'sad' TO 'meh';
--> AlreadyExists: type mood already has label 'meh'
ALTER TYPE mood RENAME TO t;
--> AlreadyExists: t already exists, as a table
ALTER TYPE mood RENAME TO feeling;
--> type mood becomes type feeling
--> table t
-->   - m public.mood default 'just fine'
-->   - ms public.mood[] default '{"just fine",sad}'
-->   + m public.feeling default 'just fine'
-->   + ms public.feeling[] default '{"just fine",sad}'
--> 1 region(s) of t: version 5

CREATE TYPE size AS ENUM ('s', 'l');
--> + type size
-->   + ["s", "l"]
CREATE TABLE u (id int, s size UNIQUE, label text DEFAULT 's'::size CHECK (label::size < 'l'));
--> + table u
-->   + id integer
-->   + s public.size
-->   + label text default 's'::public.size
-->   + constraint u_label_check check label::public.size < 'l'
-->   + constraint u_s_key unique (s)
CREATE TABLE v (s size REFERENCES u (s));
--> + table v
-->   + s public.size
-->   + constraint v_s_fkey (s) references u (s)
DROP TYPE u;
--> Invalid: u is no type: it is a table
DROP TYPE size;
--> InUse: cannot drop type size: it is needed by column s of table u, constraint v_s_fkey of table v, the default of column label of table u and 2 more. Add CASCADE to drop that too
DROP TYPE IF EXISTS size, missing CASCADE;
--> - type size
--> table u
-->   - s public.size
-->   - label text default 's'::public.size
-->   - constraint u_label_check check label::public.size < 'l'
-->   - constraint u_s_key unique (s)
-->   + label text
--> table v
-->   - s public.size
-->   - constraint v_s_fkey (s) references u (s)
--> 1 region(s) of u: version 2
--> 1 region(s) of v: version 2
--> loses all values of column s of table u
--> loses all values of column s of table v
--> warning: type missing does not exist, skipping
--> warning: drop cascades to column s of table u
--> warning: drop cascades to constraint v_s_fkey of table v
--> warning: drop cascades to the default of column label of table u
--> warning: drop cascades to constraint u_label_check of table u
--> warning: drop cascades to column s of table v
