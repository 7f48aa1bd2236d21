CREATE TABLE p (id int PRIMARY KEY, a text, b numeric, late int UNIQUE DEFERRABLE, UNIQUE (a, b));
--> + table p
-->   + id integer not null
-->   + a text
-->   + b numeric
-->   + late integer
-->   + constraint p_pkey primary key (id)
-->   + constraint p_late_key unique (late)
-->   + constraint p_a_b_key unique (a, b)
--> warning: constraint p_late_key of table p is recorded as DEFERRABLE, but regions enforce it at once
CREATE TABLE c (p bigint REFERENCES p ON DELETE CASCADE, a varchar(5), b int, FOREIGN KEY (b, a) REFERENCES p (b, a) MATCH FULL);
--> table p
--> + table c
-->   + p bigint
-->   + a character varying(5)
-->   + b integer
-->   + constraint c_p_fkey (p) references p (id)
-->   + constraint c_b_a_fkey (b, a) references p (b, a)
--> 1 region(s) of p: version 2
CREATE TABLE tree (parent int REFERENCES tree, id int PRIMARY KEY);
--> + table tree
-->   + parent integer
-->   + id integer not null
-->   + constraint tree_pkey primary key (id)
-->   + constraint tree_parent_fkey (parent) references tree (id)

CREATE TABLE bad (a int REFERENCES missing);
--> NotFound: a foreign key of table bad: table missing does not exist
CREATE TABLE bad (a int REFERENCES c);
--> Invalid: a foreign key of table bad: table c has no primary key. Add one, or name the referenced columns
CREATE TABLE bad (a text REFERENCES p);
--> Invalid: a foreign key of table bad: column a is text, which cannot be compared with column id of table p, which is integer
CREATE TABLE bad (a numeric REFERENCES p);
--> Invalid: a foreign key of table bad: column a is numeric, which cannot be compared with column id of table p, which is integer
CREATE TABLE bad (a text REFERENCES p (a));
--> Invalid: a foreign key of table bad: table p has no unique key on (a) that is not DEFERRABLE. Add one
CREATE TABLE bad (a int REFERENCES p (late));
--> Invalid: a foreign key of table bad: table p has no unique key on (late) that is not DEFERRABLE. Add one
CREATE TABLE bad (a int, b int, FOREIGN KEY (a, b) REFERENCES p);
--> Invalid: a foreign key of table bad: the numbers of its columns, 2, and of the referenced ones, 1, differ
CREATE TABLE bad (a int, b int, FOREIGN KEY (a, b) REFERENCES p (id, id));
--> Invalid: a foreign key of table bad: referenced column id appears twice

ALTER TABLE c ADD CONSTRAINT later FOREIGN KEY (b) REFERENCES tree NOT VALID;
--> table c
-->   + constraint later (b) references tree (id) not valid
--> 1 region(s) of c: version 2
ALTER TABLE c VALIDATE CONSTRAINT later;
--> table c
-->   - constraint later (b) references tree (id) not valid
-->   + constraint later (b) references tree (id)
--> 1 region(s) of c: version 3
ALTER TABLE p VALIDATE CONSTRAINT p_pkey;
--> Invalid: constraint p_pkey of table p is neither a foreign key nor a check, so it is always valid

-- References follow a rename, and constrain a change of type.
ALTER TABLE p RENAME TO parent;
--> table p becomes table parent
--> table c
-->   - constraint c_p_fkey (p) references p (id)
-->   - constraint c_b_a_fkey (b, a) references p (b, a)
-->   + constraint c_p_fkey (p) references parent (id)
-->   + constraint c_b_a_fkey (b, a) references parent (b, a)
--> 1 region(s) of parent: version 3
ALTER TABLE parent RENAME id TO key;
--> table parent
-->   - id integer not null
-->   - constraint p_pkey primary key (id)
-->   + key integer not null
-->   + constraint p_pkey primary key (key)
--> table c
-->   - constraint c_p_fkey (p) references parent (id)
-->   + constraint c_p_fkey (p) references parent (key)
--> 1 region(s) of parent: version 4
ALTER TABLE tree RENAME id TO node;
--> table c
-->   - constraint later (b) references tree (id)
-->   + constraint later (b) references tree (node)
--> table tree
-->   - id integer not null
-->   - constraint tree_pkey primary key (id)
-->   - constraint tree_parent_fkey (parent) references tree (id)
-->   + node integer not null
-->   + constraint tree_pkey primary key (node)
-->   + constraint tree_parent_fkey (parent) references tree (node)
--> 1 region(s) of tree: version 2
ALTER TABLE parent ALTER key TYPE text;
--> Invalid: constraint c_p_fkey of table c: column p is bigint, which cannot be compared with column key of table parent, which is text
ALTER TABLE c ALTER p TYPE text;
--> Invalid: constraint c_p_fkey of table c: column p is text, which cannot be compared with column key of table parent, which is integer
ALTER TABLE parent ALTER key TYPE bigint;
--> table parent
-->   - key integer not null
-->   + key bigint not null
--> 1 region(s) of parent: version 5

TRUNCATE parent;
--> InUse: cannot truncate table parent: table c refers to it. Name both, or add CASCADE
TRUNCATE parent, c;
--> table parent
--> table c
--> 1 region(s) of parent: version 6; truncate
--> 1 region(s) of c: version 4; truncate
--> loses all rows of table parent
--> loses all rows of table c
TRUNCATE tree CASCADE;
--> table c
--> table tree
--> 1 region(s) of c: version 5; truncate
--> 1 region(s) of tree: version 3; truncate
--> loses all rows of table c
--> loses all rows of table tree
--> warning: truncate cascades to table c

-- A foreign key rests on the oldest key that fits, and on that alone.
CREATE UNIQUE INDEX spare ON parent (key);
--> table parent
-->   + unique index spare btree (key)
--> 1 region(s) of parent: version 7
ALTER TABLE parent DROP CONSTRAINT p_pkey;
--> InUse: cannot drop constraint p_pkey of table parent: it is needed by constraint c_p_fkey of table c. Add CASCADE to drop that too
ALTER TABLE parent DROP CONSTRAINT p_pkey CASCADE;
--> table parent
-->   - constraint p_pkey primary key (key)
--> table c
-->   - constraint c_p_fkey (p) references parent (key)
--> 1 region(s) of parent: version 8
--> warning: drop cascades to constraint c_p_fkey of table c
ALTER TABLE c ADD FOREIGN KEY (p) REFERENCES parent (key);
--> table c
-->   + constraint c_p_fkey (p) references parent (key)
--> 1 region(s) of c: version 6
DROP INDEX spare;
--> InUse: cannot drop index spare: it is needed by constraint c_p_fkey of table c. Add CASCADE to drop that too
ALTER TABLE parent DROP a;
--> InUse: cannot drop column a of table parent: it is needed by constraint c_b_a_fkey of table c. Add CASCADE to drop that too
ALTER TABLE parent DROP a CASCADE;
--> table parent
-->   - a text
-->   - constraint p_a_b_key unique (a, b)
--> table c
-->   - constraint c_b_a_fkey (b, a) references parent (b, a)
--> 1 region(s) of parent: version 9
--> loses all values of column a of table parent
--> warning: drop cascades to constraint c_b_a_fkey of table c
DROP TABLE tree;
--> InUse: cannot drop table tree: it is needed by constraint later of table c. Add CASCADE to drop that too
DROP TABLE tree CASCADE;
--> table c
-->   - constraint later (b) references tree (node)
--> - table tree
--> loses all rows of table tree
--> warning: drop cascades to constraint later of table c
CREATE TABLE d (p int REFERENCES parent (key));
--> + table d
-->   + p integer
-->   + constraint d_p_fkey (p) references parent (key)
DROP TABLE parent, c;
--> InUse: cannot drop table c, parent: it is needed by constraint d_p_fkey of table d. Add CASCADE to drop that too
