//! Files whose meaning rests on `SET`, which the generator never writes. Each runs after those before it.

use super::Tally;
use super::pair::Pair;

const FILES: &[&str] = &[
    "CREATE TABLE t (id int PRIMARY KEY, z timestamptz DEFAULT '2026-01-01 09:00', w timestamp, d date, zs timestamptz[],
                     r tstzrange, clock timetz);
     INSERT INTO t (id, z, w, d) VALUES (1, '2026-03-07 23:30+00', '2026-03-08 02:30', '2026-11-01')",
    // Literals, in every place.
    "SET TIME ZONE 'Asia/Tokyo';
     INSERT INTO t (id, z, zs, r) VALUES (2, '2026-01-01 09:00', '{2026-01-01}', '[2026-01-01,2026-01-02 12:00+01)'),
       (3, coalesce(NULL::timestamptz, '2026-02-01'), ARRAY['2026-01-01']::timestamptz[], NULL), (4, DEFAULT, NULL, NULL);
     CREATE TABLE copy (LIKE t INCLUDING DEFAULTS, since timestamptz DEFAULT '2026-01-01' CHECK (since >= '2025-01-01'));
     CREATE INDEX ON t (id) WHERE z BETWEEN '2026-01-01' AND '2026-01-02';
     INSERT INTO copy (id) VALUES (1);
     UPDATE t SET z = '2026-06-01' WHERE z IN ('2026-02-01', '2026-02-02')",
    "SET TIME ZONE -3.5; INSERT INTO t (id, z, clock) VALUES (5, '2026-01-01', '10:00');
     SET TIME ZONE '+09:00'; INSERT INTO t (id, z, d) VALUES (6, date '2026-01-01', timestamptz '2026-01-01 01:00+00');
     SET TIME ZONE INTERVAL '+05:45' HOUR TO MINUTE; UPDATE t SET w = z WHERE id > 4;
     SET TIME ZONE DEFAULT; INSERT INTO t (id, z) VALUES (7, '2026-01-01')",
    // Casts, comparisons and arithmetic, across a change of summer time.
    "SET timezone = 'America/New_York';
     ALTER TABLE t ADD later timestamptz, ADD sooner timestamptz, ADD day date, ADD is_after boolean, ADD paris timestamp,
       ADD filled timestamptz DEFAULT timestamp '2026-07-01 12:00';
     UPDATE t SET later = z + '1 day', sooner = z - interval '2 months 1 day 1 hour', day = z, is_after = z > w,
       paris = d AT TIME ZONE 'Europe/Paris', filled = date_trunc('second', filled);
     ALTER TABLE t ALTER w TYPE timestamptz, ALTER d TYPE timestamptz USING greatest(d, z), ALTER later TYPE timestamp",
    // At any time, one of these two zones has another date than UTC.
    "CREATE TABLE days (id int, a date DEFAULT CURRENT_DATE, b date DEFAULT now(), c date DEFAULT ('now'::text)::date, e date);
     SET TIME ZONE 14; INSERT INTO days (id, e) VALUES (1, 'today'); ALTER TABLE days ADD f date DEFAULT 'tomorrow';
     SET TIME ZONE -12; INSERT INTO days (id, e) VALUES (2, LOCALTIMESTAMP); UPDATE days SET a = DEFAULT WHERE id = 1;
     RESET TIME ZONE; ALTER TABLE days ALTER c DROP DEFAULT, ADD g date DEFAULT 'yesterday'",
    "CREATE TABLE dates (d date, r daterange); SET DateStyle = 'ISO, DMY';
     INSERT INTO dates VALUES ('04.03.2024', '[01/02/03,31/12/2024]'), ('8 Jan 09', NULL);
     ALTER TABLE dates ALTER d SET DEFAULT '04.03.2024';
     SET DateStyle = YMD; INSERT INTO dates (d) VALUES ('04.03.24'), ('08-Jan-09'), ('8 Jan 2009'), ('240305'), (DEFAULT);
     SELECT set_config('datestyle', 'German', false); INSERT INTO dates (d) VALUES ('05.06.2024');
     RESET DateStyle; INSERT INTO dates (d) VALUES ('07.08.2024')",
    // A name is looked for in each schema, and a new one goes into the first that exists.
    "CREATE TYPE mood AS ENUM ('ok'); CREATE SEQUENCE numbers; CREATE TABLE nodes (id int PRIMARY KEY);
     SET search_path = app, public;
     CREATE TABLE early (id int); CREATE SCHEMA app;
     CREATE TABLE nodes (LIKE nodes, parent int REFERENCES nodes, m mood DEFAULT 'ok'::mood,
                         n bigint DEFAULT nextval('numbers'), t int REFERENCES t, PRIMARY KEY (id));
     INSERT INTO nodes (id) VALUES (1); INSERT INTO early VALUES (2); CREATE INDEX i ON early (id);
     ALTER TYPE mood ADD VALUE 'sad'; COMMENT ON INDEX i IS 'found'; DROP TABLE IF EXISTS copy, nowhere",
    "SET search_path = app, public; ALTER TABLE early ADD note text",
    "SET search_path = public, app; INSERT INTO nodes VALUES (3)",
    "SELECT setval('numbers', 10); ALTER SEQUENCE numbers INCREMENT BY 5; INSERT INTO app.nodes (id) VALUES (2)",
    // Two spellings of a range are one key, and a deferrable key lets rows trade values.
    "CREATE TABLE spans (r int4range PRIMARY KEY, n int UNIQUE DEFERRABLE);
     INSERT INTO spans VALUES ('(1,3]', 1), ('[5,6]', 2); INSERT INTO spans VALUES ('[2,4)', 3) ON CONFLICT (r) DO NOTHING;
     UPDATE spans SET n = 3 - n",
];

/// PostgreSQL accepts it, since the key is whole again by the commit.
const DUPLICATE_MIDWAY: &str = "SET CONSTRAINTS ALL DEFERRED; UPDATE spans SET n = 1; UPDATE spans SET n = NULL";

pub async fn play(pair: &Pair<'_>, _: u64, _: &mut Tally, history: &mut Vec<String>) -> Result<(), String> {
    for file in FILES {
        history.push((*file).to_owned());
        pair.reference.query(file).await;
        pair.reference.query("RESET search_path; RESET DateStyle; SET TIME ZONE 'UTC'").await;
        pair.must(&pair.database, file).await?;
        pair.compare_everything().await?;
    }
    let refusal = pair.execute(&pair.database, DUPLICATE_MIDWAY).await?.err().unwrap_or_default();
    assert!(refusal.contains("spans_n_key"), "{refusal}");
    pair.compare_everything().await?;
    pair.compare_reloaded_dump().await
}
