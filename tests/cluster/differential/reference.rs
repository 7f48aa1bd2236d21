//! Reading a PostgreSQL database: the reference, a shard, or a loaded dump.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_testing::SCHEMA_FACTS;
use serde::Deserialize;
use tokio_postgres::{NoTls, SimpleQueryMessage};

/// Each column's value in its text form.
pub type Row = BTreeMap<String, Option<String>>;

/// The planner counts on these for a GIN or GiST index on a plain type.
pub const EXTENSIONS: &str =
    "CREATE EXTENSION btree_gin SCHEMA pg_catalog; CREATE EXTENSION btree_gist SCHEMA pg_catalog";

const TABLES: &str = "
SELECT json_build_object(
    'id', c.oid::bigint, 'schema', c.relnamespace::regnamespace, 'name', c.relname,
    'columns', ARRAY(
        SELECT json_build_object(
            'number', attnum, 'name', attname, 'data_type', format_type(atttypid, atttypmod),
            'has_default', atthasdef OR attidentity <> '', 'is_generated_always', attidentity = 'a',
            'labels', ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = atttypid ORDER BY enumsortorder))
          FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
    'uses_sequences', EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attidentity <> '')
        OR EXISTS (SELECT FROM pg_attrdef WHERE adrelid = c.oid AND pg_get_expr(adbin, adrelid) ~ 'nextval'),
    'primary_key', (SELECT conname FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'),
    'has_deferrable_key', EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND NOT indimmediate),
    'constraints', ARRAY(SELECT conname FROM pg_constraint WHERE conrelid = c.oid AND contype <> 'n' ORDER BY 1),
    'indexes', ARRAY(SELECT relname FROM pg_index JOIN pg_class i ON i.oid = indexrelid WHERE indrelid = c.oid ORDER BY 1))
  FROM pg_class c WHERE relkind = 'r' AND c.oid >= 16384 ORDER BY c.oid";

/// What a region should have of the table `$table`. Its NOT NULL constraints bear no names of the catalog's.
const REGION_FACTS: &str = "
SELECT concat_ws(' ', 'column', row_number() OVER (ORDER BY attnum), attname, format_type(atttypid, atttypmod),
                 attcollation::regcollation, attnotnull)
  FROM pg_attribute WHERE attrelid = $table AND attnum > 0 AND NOT attisdropped;
SELECT concat_ws(' ', 'constraint', conname, replace(pg_get_constraintdef(oid), ' DEFERRABLE', ''))
  FROM pg_constraint WHERE conrelid = $table AND contype NOT IN ('f', 'n');
SELECT regexp_replace(pg_get_indexdef(indexrelid), ' ON [^ ]+', '') FROM pg_index WHERE indrelid = $table";

/// Rows that are there may break these, but rows that are written again may not.
const UNVALIDATED_CHECKS: &str = "
SELECT format('ALTER TABLE %s DROP CONSTRAINT %I;', $table, conname) AS remove,
       format('ALTER TABLE %1$s ADD CONSTRAINT %2$I %3$s; COMMENT ON CONSTRAINT %2$I ON %1$s IS %4$L;',
              $table, conname, pg_get_constraintdef(oid), obj_description(oid, 'pg_constraint')) AS restore
  FROM pg_constraint WHERE conrelid = $table AND contype = 'c' AND NOT convalidated";

const ENUMS: &str = "
SELECT enumtypid::regtype::text AS name, array_agg(enumlabel ORDER BY enumsortorder) AS labels
  FROM pg_enum GROUP BY enumtypid ORDER BY length(enumtypid::regtype::text) DESC";

#[derive(Clone, Debug, Deserialize)]
pub struct Table {
    pub id: u64,
    pub schema: String,
    pub name: String,
    pub columns: Vec<Column>,
    pub uses_sequences: bool,
    pub primary_key: Option<String>,
    pub has_deferrable_key: bool,
    pub constraints: Vec<String>,
    pub indexes: Vec<String>,
    /// In metasrv.
    #[serde(default)]
    pub is_partitioned: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Column {
    pub number: u32,
    pub name: String,
    pub data_type: String,
    pub has_default: bool,
    pub is_generated_always: bool,
    pub labels: Vec<String>,
}

impl Table {
    pub fn qualified(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }
}

pub struct Database(tokio_postgres::Client);

impl Database {
    pub async fn connect(url: &str) -> Self {
        let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
        tokio::spawn(connection);
        client.batch_execute("SET TIME ZONE 'UTC'").await.unwrap();
        Self(client)
    }

    pub async fn try_run(&self, sql: &str) -> Result<(), tokio_postgres::Error> {
        self.0.batch_execute(sql).await
    }

    pub async fn query(&self, sql: &str) -> Vec<Row> {
        let messages = self.0.simple_query(sql).await.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
        let rows = messages.iter().filter_map(|message| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            let names = row.columns().iter().map(|column| column.name().to_owned());
            Some(names.enumerate().map(|(index, name)| (name, row.get(index).map(str::to_owned))).collect())
        });
        rows.collect()
    }

    /// The results of queries that each give one column.
    pub async fn lines(&self, sql: &str) -> Vec<String> {
        self.query(sql).await.into_iter().flat_map(Row::into_values).flatten().collect()
    }

    pub async fn tables(&self) -> Vec<Table> {
        self.lines(TABLES).await.iter().map(|table| serde_json::from_str(table).unwrap()).collect()
    }

    pub async fn replace_rows(&self, table: &Table, rows: &[Row]) -> Result<(), String> {
        let name = table.qualified();
        let checks = self.query(&UNVALIDATED_CHECKS.replace("$table", &format!("'{name}'::regclass"))).await;
        let statements = |column: &str| checks.iter().filter_map(|check| check[column].clone()).collect::<String>();
        let mut script = format!("SET LOCAL session_replication_role = replica; DELETE FROM {name};");
        script += &statements("remove");
        for row in rows {
            let values: Vec<_> = table.columns.iter().map(|column| literal(row[&column.name].as_deref())).collect();
            script += &format!("INSERT INTO {name} OVERRIDING SYSTEM VALUE VALUES ({});", values.join(", "));
        }
        script += &statements("restore");
        self.try_run(&script).await.map_err(|error| format!("PostgreSQL refuses metasrv's rows: {error:?}"))
    }

    /// The whole schema as it would be after `script`, which is then taken back.
    pub async fn schema_facts(&self, script: &str) -> Result<BTreeSet<String>, String> {
        let facts = match self.try_run(&format!("BEGIN;\n{script}")).await {
            Ok(()) => Ok(self.lines(SCHEMA_FACTS).await.into_iter().collect()),
            Err(error) => Err(format!("PostgreSQL cannot load the dump: {error:?}\n{script}")),
        };
        self.query("ROLLBACK").await;
        facts
    }

    /// A shard starts the names of indexes with `prefix`, and has its own names for enums, so they go by their labels.
    pub async fn region_facts(&self, table: &str, prefix: &str) -> BTreeSet<String> {
        self.query("BEGIN; SET LOCAL search_path = ''").await;
        let facts = self.lines(&REGION_FACTS.replace("$table", &format!("'{table}'::regclass"))).await;
        let enums = self.query(ENUMS).await;
        self.query("ROLLBACK").await;
        let by_labels =
            |fact: String, row: &Row| fact.replace(row["name"].as_ref().unwrap(), row["labels"].as_ref().unwrap());
        facts.iter().map(|fact| enums.iter().fold(fact.replacen(prefix, "", 1), by_labels)).collect()
    }
}

pub fn literal(text: Option<&str>) -> String {
    text.map_or("NULL".to_owned(), |text| format!("'{}'", text.replace('\'', "''")))
}
