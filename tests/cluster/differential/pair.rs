//! A metasrv database and a reference database, kept in step and compared. An `Err` is a difference.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_client::v1::{
    DumpRequest, ExecuteResponse, ExecuteSqlRequest, ListRegionsRequest, ListTablesRequest, Name, ProcedureState,
    SubmitOptions,
};
use metasrv_client::{Client, Error};
use metasrv_testing::PATIENCE;
use serde_json::value::RawValue;

use super::excuses;
use super::generate::{Request, Step};
use super::reference::{Database, EXTENSIONS, Row, Table};
use crate::harness::{Kind, Shards};

pub const DDL_ACCEPTED: &str = "DDL accepted";
pub const DDL_REFUSED: &str = "DDL refused";
pub const ROWS_ACCEPTED: &str = "rows accepted";
pub const ROWS_REFUSED: &str = "rows refused";

/// For each sequence, a statement that puts it where it stands.
const POSITIONS: &str = "
SELECT format($$SELECT format('SELECT setval(%%L, %%s, %%s)', %1$L, last_value, is_called::text) FROM %1$s$$,
              seqrelid::regclass)
  FROM pg_sequence";

/// Whether metasrv accepted a request, or else why not.
type Verdict = Result<(), String>;

pub struct Pair<'a> {
    pub kind: Kind,
    client: &'a Client,
    pub database: String,
    pub reference: Database,
    pub reference_url: String,
    /// Empty, to load dumps into.
    scratch: &'a Database,
    /// By node.
    shards: BTreeMap<u64, Database>,
}

impl<'a> Pair<'a> {
    pub async fn new(cluster: &Shards, client: &'a Client, scratch: &'a Database, database: String) -> Self {
        let postgres = cluster.postgres();
        let reference_url = postgres.admin_url(&postgres.create_database());
        let reference = Database::connect(&reference_url).await;
        reference.query(EXTENSIONS).await;
        let mut shards = BTreeMap::new();
        for (node, name) in &cluster.databases {
            shards.insert(*node, Database::connect(&postgres.url(name)).await);
        }
        let kind = if shards.is_empty() { Kind::Sqlite } else { Kind::Postgres };
        let pair = Self { kind, client, database, reference, reference_url, scratch, shards };
        pair.must("default", &format!("CREATE DATABASE {}", pair.database)).await.unwrap();
        pair
    }

    pub async fn close(self) {
        self.must("default", &format!("DROP DATABASE {} CASCADE", self.database)).await.unwrap();
    }

    pub async fn tables(&self) -> Result<Vec<Table>, String> {
        let request = ListTablesRequest { database: self.database.clone(), ..Default::default() };
        let (own, mut tables) = (self.client.tables(request).await.unwrap(), self.reference.tables().await);
        for table in &mut tables {
            let found = own.iter().find(|own| own.name == Some(self.name(table)));
            table.is_partitioned = found.ok_or_else(|| format!("metasrv lacks {}", table.qualified()))?.regions > 1;
        }
        Ok(tables)
    }

    /// Runs a step on both sides, keeps it on both or on neither, and says which. Keeps `tables` up to date.
    pub async fn run(&self, step: &Step, tables: &mut Vec<Table>) -> Result<&'static str, String> {
        let expected = self.reference.try_run(&format!("BEGIN; {}; SET CONSTRAINTS ALL IMMEDIATE", step.sql)).await;
        let expected = expected.map_err(|error| error.as_db_error().expect("PostgreSQL answers").clone());
        let is_rows = step.sql.contains("INSERT INTO");
        let outcome = match expected {
            Ok(()) => match self.send(step).await? {
                Ok(()) => {
                    self.reference.query("COMMIT").await;
                    if !is_rows {
                        *tables = self.tables().await?;
                    }
                    self.compare_table_of(step, tables).await?;
                    return Ok(if is_rows { ROWS_ACCEPTED } else { DDL_ACCEPTED });
                }
                Err(refusal) => {
                    self.reference.query("ROLLBACK").await;
                    excuses::for_refusing(&refusal).ok_or_else(|| format!("only metasrv refuses: {refusal}"))?
                }
            },
            Err(error) => {
                self.reference.query("ROLLBACK").await;
                let unevaluable = if step.converts_rows() { self.unevaluable(&step.to_string()).await } else { None };
                match excuses::for_accepting(&error, step).or(unevaluable) {
                    Some(excuse) => excuse,
                    None if self.send(step).await?.is_ok() => return Err(format!("only PostgreSQL refuses: {error}")),
                    None if is_rows => ROWS_REFUSED,
                    None => DDL_REFUSED,
                }
            }
        };
        let draws = step.sql.contains("nextval") || step.table.as_ref().is_some_and(|table| table.uses_sequences);
        if is_rows && draws || numbers_rows(step) {
            self.level_sequences().await?;
        }
        Ok(outcome)
    }

    pub async fn compare_everything(&self) -> Result<(), String> {
        let loaded = self.scratch.schema_facts(&self.dump(&self.database, true).await).await?;
        same_facts("the dump", &self.reference.schema_facts("").await?, &loaded)?;
        for table in self.reference.tables().await {
            same_rows(&table, self.expected_rows(&table).await, self.scan(&table).await?)?;
            self.compare_regions(&table).await?;
        }
        let findings = self.client.verify().await.unwrap();
        if findings.is_empty() { Ok(()) } else { Err(format!("verify finds {findings:?}")) }
    }

    /// metasrv's own dump, loaded into another database, gives the same dump again.
    pub async fn compare_reloaded_dump(&self) -> Result<(), String> {
        let dump = self.dump(&self.database, false).await;
        self.must("default", "CREATE DATABASE copy").await?;
        let loaded = self.must("copy", &dump).await;
        let again = self.dump("copy", false).await;
        self.must("default", "DROP DATABASE copy CASCADE").await?;
        let statements = |dump: &str| dump.lines().filter(|line| !line.starts_with("--")).collect::<String>();
        loaded?;
        if statements(&dump) == statements(&again) { Ok(()) } else { Err(format!("{dump}\nreloads as\n{again}")) }
    }

    fn name(&self, table: &Table) -> Name {
        Name { database: self.database.clone(), schema: table.schema.clone(), name: table.name.clone() }
    }

    async fn dump(&self, database: &str, postgres: bool) -> String {
        self.client.dump(DumpRequest { database: database.into(), postgres }).await.unwrap()
    }

    pub async fn send(&self, step: &Step) -> Result<Verdict, String> {
        let rows = match &step.request {
            Request::Sql(sql) => return self.execute(&self.database, sql).await,
            Request::Put(rows) => rows,
        };
        let mut table = self.client.rows(self.name(step.table.as_ref().unwrap())).await.unwrap();
        match table.put(rows).await {
            Ok(()) => Ok(Ok(())),
            Err(failure) if matches!(failure.error, Error::Refused { .. }) => Ok(Err(failure.to_string())),
            Err(failure) => Err(format!("the put neither succeeds nor is refused: {failure}")),
        }
    }

    /// Why a dry run refuses the text, if it does.
    pub async fn check(&self, sql: &str) -> Option<String> {
        self.dry_run(sql).await.problems.first().map(|problem| problem.message.clone())
    }

    /// The excuse for either verdict on a text with an expression that metasrv leaves unchecked until a row needs it.
    pub async fn unevaluable(&self, sql: &str) -> Option<&'static str> {
        let ExecuteResponse { warnings, plan, .. } = self.dry_run(sql).await;
        let mut all = warnings.iter().chain(plan.iter().flat_map(|statement| &statement.warnings));
        all.find(|warning| warning.ends_with("if a row needs it")).and_then(|warning| excuses::for_refusing(warning))
    }

    async fn dry_run(&self, sql: &str) -> ExecuteResponse {
        let (sql, database) = (sql.into(), self.database.clone());
        let request = ExecuteSqlRequest { sql, database, dry_run: true, list_problems: true, ..Default::default() };
        self.client.execute_sql(request).await.unwrap()
    }

    pub async fn execute(&self, database: &str, sql: &str) -> Result<Verdict, String> {
        let options = SubmitOptions { wait: true, wait_timeout: PATIENCE.try_into().ok(), ..Default::default() };
        let request = ExecuteSqlRequest {
            sql: sql.into(),
            database: database.into(),
            list_problems: true,
            options: Some(options),
            ..Default::default()
        };
        let response = self.client.execute_sql(request).await.map_err(|error| format!("{sql}: {error}"))?;
        if let Some(problem) = response.problems.first() {
            return Ok(Err(format!("line {}: {}", problem.line, problem.message)));
        }
        let Some(procedure) = response.procedure else { return Ok(Ok(())) };
        match (procedure.state(), procedure.error.unwrap_or_default()) {
            (ProcedureState::Done, _) => Ok(Ok(())),
            (ProcedureState::Failed | ProcedureState::RolledBack, error) => Ok(Err(error)),
            (ProcedureState::Partial, error) if sql.contains("COMMIT") => Ok(Err(error)),
            (state, error) => Err(format!("{sql} is {}: {error}", state.name())),
        }
    }

    pub async fn must(&self, database: &str, sql: &str) -> Result<(), String> {
        self.execute(database, sql).await?.map_err(|refusal| format!("metasrv refuses {sql}: {refusal}"))
    }

    /// Statements that put each sequence where it stands in the reference.
    pub async fn sequence_positions(&self) -> Vec<String> {
        self.reference.lines(&self.reference.lines(POSITIONS).await.join(";")).await
    }

    pub async fn level_sequences(&self) -> Result<(), String> {
        for statement in self.sequence_positions().await {
            self.must(&self.database, &statement).await?;
        }
        Ok(())
    }

    async fn compare_table_of(&self, step: &Step, tables: &[Table]) -> Result<(), String> {
        let Some(before) = &step.table else { return Ok(()) };
        if numbers_rows(step) {
            return self.adopt_numbering_of(step).await;
        }
        let Some(table) = tables.iter().find(|table| table.id == before.id) else { return Ok(()) };
        same_rows(table, self.expected_rows(table).await, self.scan(table).await?)
    }

    /// The step may have numbered the rows of any table.
    pub async fn adopt_numbering_of(&self, step: &Step) -> Result<(), String> {
        for table in self.reference.tables().await {
            let before = step.table.as_ref().filter(|before| before.qualified() == table.qualified());
            self.adopt_numbering(&table, before.map_or(0, |before| before.columns.last().unwrap().number)).await?;
        }
        Ok(())
    }

    /// The columns up to number `known` must be equal row for row, and the others hold the same values in any order.
    /// The reference then takes metasrv's order.
    async fn adopt_numbering(&self, table: &Table, known: u32) -> Result<(), String> {
        let (expected, found) = (self.expected_rows(table).await, self.scan(table).await?);
        let (old, new): (Vec<_>, Vec<_>) = table.columns.iter().partition(|column| column.number <= known);
        for group in new.into_iter().map(|column| vec![column]).chain([old]) {
            let part =
                |row: &Row| group.iter().map(|it| (it.name.clone(), row.get(&it.name).cloned().flatten())).collect();
            same_rows(table, expected.iter().map(part).collect(), found.iter().map(part).collect())?;
        }
        if same_rows(table, expected, found.clone()).is_ok() {
            return Ok(());
        }
        self.reference.replace_rows(table, &found).await
    }

    async fn compare_regions(&self, table: &Table) -> Result<(), String> {
        let expected = self.reference.region_facts(&table.qualified(), "").await;
        let request = ListRegionsRequest { table: Some(self.name(table)), ..Default::default() };
        for region in self.client.regions(request).await.unwrap() {
            if let Some(shard) = self.shards.get(&region.node_id) {
                let found = shard.region_facts(&region.location, &format!("r{}_", region.id)).await;
                same_facts(&format!("region {} of {}", region.id, table.qualified()), &expected, &found)?;
            }
        }
        Ok(())
    }

    pub async fn expected_rows(&self, table: &Table) -> Vec<Row> {
        self.reference.query(&format!("TABLE {}", table.qualified())).await
    }

    async fn scan(&self, table: &Table) -> Result<Vec<Row>, String> {
        let failed = |error| format!("cannot scan {}: {error}", table.qualified());
        let mut opened = self.client.rows(self.name(table)).await.map_err(failed)?;
        let (mut scan, mut rows) = (opened.scan(), Vec::new());
        while let Some(page) = scan.next().await.map_err(failed)? {
            rows.extend(page.iter().map(|row| text_forms(row)));
        }
        Ok(rows)
    }
}

pub fn numbers_rows(step: &Step) -> bool {
    step.sql.contains(" ADD ") && ["serial", "IDENTITY", "nextval"].iter().any(|word| step.sql.contains(word))
}

fn text_forms(json: &str) -> Row {
    let text_form = |raw: &str| match raw {
        "null" => None,
        "true" | "false" => Some(raw[..1].to_owned()),
        _ => Some(serde_json::from_str(raw).unwrap_or_else(|_| raw.to_owned())),
    };
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json).unwrap();
    fields.into_iter().map(|(name, value)| (name, text_form(value.get()))).collect()
}

fn same_rows(table: &Table, mut expected: Vec<Row>, mut found: Vec<Row>) -> Result<(), String> {
    expected.sort();
    found.sort();
    if expected == found {
        return Ok(());
    }
    Err(format!("the rows of {} differ\nPostgreSQL: {expected:?}\nmetasrv:    {found:?}", table.qualified()))
}

fn same_facts(place: &str, expected: &BTreeSet<String>, found: &BTreeSet<String>) -> Result<(), String> {
    let (lacks, extra): (Vec<_>, Vec<_>) = (expected.difference(found).collect(), found.difference(expected).collect());
    if expected == found { Ok(()) } else { Err(format!("{place} lacks {lacks:#?}\nand has {extra:#?}")) }
}
