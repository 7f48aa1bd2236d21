//! The scripts in tests/scenarios: SQL, with the effect of each statement recorded below it in `-->` lines.
//!
//! Those in `postgres` must also run alike on PostgreSQL; those in `metasrv` use what PostgreSQL lacks, on SQLite
//! regions. To record them anew, run with `METASRV_TEST_RECORD=1` and read the diff.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use metasrv_catalog::region::EngineKind;
use metasrv_sql::Dialect;
use metasrv_testing::{Postgres, SCHEMA_FACTS};
use metasrv_types::DEFAULT_DATABASE;

use crate::describe;
use crate::session::{Session, try_task};

const OUTPUT_MARK: &str = "-->";

/// The planner counts on shards to have these where an index needs them.
const EXTENSIONS: &str = "CREATE EXTENSION btree_gin SCHEMA pg_catalog; CREATE EXTENSION btree_gist SCHEMA pg_catalog";

/// Runs a statement, and says how it went without ending the script.
const TRY_FUNCTION: &str = "
SET client_min_messages = error;
CREATE FUNCTION pg_temp.try(statement text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN EXECUTE statement; RETURN 'accepted';
EXCEPTION WHEN OTHERS THEN RETURN 'refused: ' || SQLERRM; END $$;
";

#[test]
fn scenarios_match_their_records() {
    let mut changed = Vec::new();
    for (folder, engine) in [("postgres", EngineKind::Postgres), ("metasrv", EngineKind::Sqlite)] {
        for (path, script) in scripts(folder) {
            let played = play(&script, engine);
            if std::env::var_os("METASRV_TEST_RECORD").is_some() {
                fs::write(&path, played).unwrap();
            } else if !played.lines().eq(script.lines()) {
                let same = played.lines().zip(script.lines()).take_while(|(now, recorded)| now == recorded).count();
                changed.push(format!("{}:{} is now {:?}", path.display(), same + 1, played.lines().nth(same)));
            }
        }
    }
    assert!(changed.is_empty(), "{}", changed.join("\n"));
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn scenarios_agree_with_postgres() {
    let postgres = Postgres::shared();
    let mut differences = Vec::new();
    for (path, script) in scripts("postgres") {
        let statements: Vec<_> = chunks(&script).into_iter().filter(|chunk| is_statement(chunk)).collect();
        let found = compare_with_postgres(&postgres, &statements);
        differences.extend(found.into_iter().map(|difference| format!("{}: {difference}", path.display())));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// Both must accept the same statements, and the catalog's dump must load as the schema that PostgreSQL ends with.
pub fn compare_with_postgres(postgres: &Postgres, statements: &[String]) -> Vec<String> {
    let (reference, loaded) = (postgres.create_database(), postgres.create_database());
    for database in [&reference, &loaded] {
        postgres.admin_sql(database, EXTENSIONS);
    }
    let tries: String = statements.iter().map(|sql| format!("SELECT pg_temp.try($try${sql}$try$);\n")).collect();
    let verdicts = postgres.sql(&reference, &format!("{TRY_FUNCTION}{tries}"));
    assert_eq!(verdicts.lines().count(), statements.len(), "{verdicts}");
    let mut session = Session::new(EngineKind::Postgres);
    let mut differences = Vec::new();
    for (sql, verdict) in statements.iter().zip(verdicts.lines()) {
        let own = try_task(sql).and_then(|task| session.run(&task).map(drop).map_err(|error| error.to_string()));
        if own.is_ok() != (verdict == "accepted") {
            differences.push(format!("{}\n  PostgreSQL {verdict}\n  metasrv {own:?}", sql.trim()));
        }
    }
    let dump = metasrv_sql::dump(&session.catalog, DEFAULT_DATABASE, Dialect::Postgres, &BTreeMap::new()).unwrap();
    differences.extend(postgres.try_sql(&loaded, &dump).err().map(|error| format!("the dump does not load: {error}")));
    let facts = |database| postgres.sql(database, SCHEMA_FACTS).lines().map(str::to_owned).collect::<BTreeSet<_>>();
    let (expected, found) = (facts(&reference), facts(&loaded));
    differences.extend(expected.difference(&found).map(|fact| format!("only PostgreSQL has {fact}")));
    differences.extend(found.difference(&expected).map(|fact| format!("only metasrv has {fact}")));
    differences
}

/// The statements of each script.
pub fn all_statements() -> Vec<Vec<String>> {
    let scripts = ["postgres", "metasrv"].into_iter().flat_map(|folder| scripts(folder).into_values());
    scripts.map(|script| chunks(&script).into_iter().filter(|chunk| is_statement(chunk)).collect()).collect()
}

fn scripts(folder: &str) -> BTreeMap<PathBuf, String> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scenarios").join(folder)).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let scripts: BTreeMap<_, _> = paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect();
    assert!(!scripts.is_empty());
    scripts
}

/// The script's statements, comments and blank lines, without its recorded output.
fn chunks(script: &str) -> Vec<String> {
    let mut chunks: Vec<String> = Vec::new();
    for line in script.lines().filter(|line| !line.starts_with(OUTPUT_MARK)) {
        match chunks.last_mut() {
            Some(open) if is_statement(open) && !open.ends_with(";\n") => *open += &format!("{line}\n"),
            _ => chunks.push(format!("{line}\n")),
        }
    }
    chunks
}

fn is_statement(chunk: &str) -> bool {
    chunk != "\n" && !chunk.starts_with("--")
}

fn play(script: &str, engine: EngineKind) -> String {
    let mut session = Session::new(engine);
    session.environment.keeps_dropped = script.contains("UNDROP");
    let mut played = String::new();
    for chunk in chunks(script) {
        played += &chunk;
        if is_statement(&chunk) {
            for line in outcome(&mut session, &chunk) {
                played += &format!("{OUTPUT_MARK} {}\n", line.replace("default.public.", ""));
            }
        }
    }
    played
}

fn outcome(session: &mut Session, sql: &str) -> Vec<String> {
    let before = session.catalog.clone();
    let outcome = try_task(sql).map(|task| session.run(&task));
    session.check_reload();
    match outcome {
        Ok(Ok(changes)) => describe::effect(&before, &session.catalog, &changes),
        Ok(Err(refusal)) => vec![format!("{:?}: {refusal}", refusal.kind())],
        Err(_) => vec!["the parser refuses it".to_owned()],
    }
}
