-- A schema as an application ships it. Each part is there for what pg_dump makes of it.
CREATE SCHEMA audit;
CREATE TYPE loan_state AS ENUM ('open', 'returned', 'won''t return');
CREATE SEQUENCE card_numbers START 1000 INCREMENT 10;

CREATE TABLE members (
    id serial PRIMARY KEY,
    card bigint NOT NULL DEFAULT nextval('card_numbers') UNIQUE,
    "Full Name" varchar(80) COLLATE "C" NOT NULL CHECK ("Full Name" <> ''),
    email text,
    role varchar(10) DEFAULT 'reader' CHECK (role IN ('reader', 'staff')),
    joined timestamptz(3) NOT NULL DEFAULT now()
) WITH (fillfactor = 90);
CREATE UNIQUE INDEX members_by_email ON members (lower(email)) WHERE email IS NOT NULL;

CREATE TABLE books (
    id bigint GENERATED ALWAYS AS IDENTITY (START 100) PRIMARY KEY,
    isbn char(13) NOT NULL,
    price numeric(7, 2) DEFAULT -1 CHECK (price BETWEEN -1 AND 500),
    tags text[] NOT NULL DEFAULT '{}',
    details jsonb DEFAULT '{"pages": null}',
    cover bytea,
    UNIQUE (isbn) INCLUDE (price)
);
ALTER TABLE books ALTER cover SET STORAGE EXTERNAL, ALTER isbn SET STATISTICS 500;
CREATE INDEX ON books USING gin (tags);
CREATE INDEX ON books (isbn bpchar_pattern_ops, price DESC NULLS LAST);

CREATE TABLE loans (
    member int REFERENCES members ON DELETE CASCADE,
    book bigint REFERENCES books DEFERRABLE INITIALLY DEFERRED,
    state loan_state NOT NULL DEFAULT 'open',
    term interval DEFAULT '3 weeks',
    taken date DEFAULT current_date,
    PRIMARY KEY (member, book)
);
ALTER TABLE loans ADD CONSTRAINT not_too_long CHECK (term < '1 year') NOT VALID;

CREATE UNLOGGED TABLE audit.events (id uuid DEFAULT gen_random_uuid(), origin inet, "order" smallserial);

COMMENT ON TABLE members IS 'People; with a semicolon, a ''quote''
and a second line';
COMMENT ON COLUMN books.price IS '-1 is not for sale';
COMMENT ON INDEX members_by_email IS 'Sign-in';
