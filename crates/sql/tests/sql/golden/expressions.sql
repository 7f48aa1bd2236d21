CREATE TABLE defaults (
    negative int DEFAULT -1 NOT NULL,
    twice int DEFAULT - -1,
    cast_first int DEFAULT -1::int,
    sum int DEFAULT 1 + 2 * 3 - (4 - 5) % 2,
    truth bool DEFAULT (NOT false),
    stamp timestamp DEFAULT (now() AT TIME ZONE 'utc'),
    precise timestamptz DEFAULT CURRENT_TIMESTAMP(3),
    day date DEFAULT date '2030-01-02',
    moment timestamptz DEFAULT timestamp with time zone '2030-01-02 03:04:05+00',
    span interval DEFAULT interval '1' day,
    epoch int DEFAULT extract(epoch FROM now())::int,
    fixed char(3) DEFAULT char 'abc',
    bits bit(8) DEFAULT x'0f',
    list text[] DEFAULT ARRAY['a', 'b'],
    empty int[] DEFAULT ARRAY[]::int[],
    document jsonb DEFAULT '{}'::jsonb,
    nothing varchar(5) DEFAULT NULL::character varying,
    id uuid DEFAULT pg_catalog.gen_random_uuid()
);

CREATE TABLE checks (
    a int, b int, path text, floor numeric, position int, list int[], document jsonb,
    CONSTRAINT c01 CHECK (a>-1 AND a<>-2 AND a != 3 OR NOT b = 1 AND b ISNULL),
    CONSTRAINT c02 CHECK (a NOT BETWEEN 1 AND b + 2 AND b BETWEEN SYMMETRIC 9 AND 1),
    CONSTRAINT c03 CHECK (a IN (1, 2) AND b NOT IN (3, 4) AND checks.a = ANY (list) AND b <> ALL (ARRAY[5, 6])),
    CONSTRAINT c04 CHECK (path ~ '^/' = (path || 'y' !~* 'x')),
    CONSTRAINT c05 CHECK (path LIKE 'a!%' ESCAPE '!' OR path NOT ILIKE ALL (ARRAY['b%']) OR path SIMILAR TO 'c+'),
    CONSTRAINT c06 CHECK (floor(floor) > position AND position('a' IN path) > 0),
    CONSTRAINT c07 CHECK (substring(path FROM 2 FOR 3) <> substring(path, 1) AND substring(path FOR 1) <> substr(path, 2)),
    CONSTRAINT c08 CHECK (trim(path) = trim(LEADING 'x' FROM path) AND overlay(path PLACING 'y' FROM 1) <> ''),
    CONSTRAINT c09 CHECK (CASE a WHEN 1 THEN true ELSE b IS DISTINCT FROM a END IS NOT FALSE),
    CONSTRAINT c10 CHECK (document -> 'a' ->> 'b' = 'c' AND document ? 'd' AND list[1] & 4 | ~a << 1 > 0),
    CONSTRAINT c11 CHECK (coalesce(a, nullif(b, 0)) < greatest(1, CAST(floor AS int)) AND (a, b) <> ROW(0, 0)),
    CONSTRAINT c12 CHECK (path COLLATE "C" > 'a' AND a OPERATOR(pg_catalog.+) 1 NOTNULL),
    CONSTRAINT c13 CHECK (a < -2 ^ 2 AND path <> current_user)
);
