//! Sources, sinks, and the `FROM` clause of a table.

use metasrv_catalog::job::{Connection, ExternalName, check_secret_name, check_url};
use metasrv_catalog::{AlterSource, CreateSink, CreateSource, SinkTarget, TableFeed, Task};
use metasrv_types::{Expr, QualifiedName};
use sqlparser::tokenizer::{Location, Token};

use super::Reader;
use super::settings::boolean;
use super::words::Words;
use crate::error::{Refusal, Result};

const SOURCE_OPTIONS: &[&str] = &["connector", "url", "password_secret"];
const JSONL_OPTIONS: &[&str] = &["connector", "path", "auto_refresh_schema"];
const POSTGRES_OPTIONS: &[&str] = &["connector", "url", "password_secret", "table", "auto_refresh_schema"];
const QUERY_CLAUSES: &[&str] =
    &["JOIN", "INNER", "LEFT", "RIGHT", "FULL", "CROSS", "GROUP BY", "HAVING", "ORDER BY", "LIMIT", "UNION"];

/// `(name = value, ...)`. No refusal repeats a value, which may be a password.
struct Options {
    at: Location,
    given: Vec<(Location, String, String)>,
}

impl Reader<'_, '_> {
    pub(super) fn create_source(&mut self) -> Result<Task> {
        let (if_not_exists, name) = (self.eat("IF NOT EXISTS"), self.qualified_name()?);
        self.expect("WITH")?;
        let options = self.options()?;
        options.allow(SOURCE_OPTIONS)?;
        options.connector(&["postgres"])?;
        Ok(Task::CreateSource(CreateSource { name, if_not_exists, connection: options.connection()? }))
    }

    pub(super) fn alter_source(&mut self) -> Result<Task> {
        let (if_exists, name) = (self.eat("IF EXISTS"), self.qualified_name()?);
        self.refuse_in("ALTER SOURCE", &["RENAME", "SET SCHEMA"])?;
        let (url, password_secret) = if self.eat("RESET") {
            self.list(|reader| reader.expect("PASSWORD_SECRET"))?;
            (None, Some(String::new()))
        } else {
            self.expect("SET")?;
            let options = self.options()?;
            options.allow(&["url", "password_secret"])?;
            (options.checked("url", check_url)?, options.checked("password_secret", check_secret_name)?)
        };
        Ok(Task::AlterSource(AlterSource { name, if_exists, url, password_secret }))
    }

    /// What follows `FROM` in `CREATE TABLE`.
    pub(super) fn table_feed(&mut self) -> Result<TableFeed> {
        let source = self.qualified_name()?;
        self.expect("TABLE")?;
        let table = external_name(self.here(), &self.string()?)?;
        Ok(TableFeed { source, table, all_columns: false, relation: false })
    }

    pub(super) fn create_sink(&mut self) -> Result<Task> {
        let (if_not_exists, name) = (self.eat("IF NOT EXISTS"), self.qualified_name()?);
        let (from, columns, target) = if self.eat("INTO") {
            let (table, columns) = (self.qualified_name()?, self.optional_names()?);
            let (from, target) = self.query_into(table)?;
            (from, columns, target)
        } else if self.eat("FROM") {
            let (from, columns) = (self.qualified_name()?, self.optional_names()?);
            self.expect("WITH")?;
            (from, columns, self.options()?.outside_target()?)
        } else {
            return self.unexpected("FROM or INTO");
        };
        Ok(Task::CreateSink(CreateSink { name, if_not_exists, from, columns, target }))
    }

    /// `AS SELECT ... FROM from [WHERE ...]`, or `FROM from` for all its columns.
    fn query_into(&mut self, table: QualifiedName) -> Result<(QualifiedName, SinkTarget)> {
        let mut outputs = Vec::new();
        if !self.sees("FROM") {
            self.expect("AS SELECT")?;
            self.refuse_in("CREATE SINK", &["DISTINCT"])?;
            if !self.consume_token(&Token::Mul) {
                outputs = self.comma_separated(Self::output)?;
            }
        }
        self.expect("FROM")?;
        let from = self.qualified_name()?;
        let filter = self.after("WHERE", Self::expr)?.map(Box::new);
        self.refuse_in("CREATE SINK", QUERY_CLAUSES)?;
        Ok((from, SinkTarget::Table { table, outputs, filter }))
    }

    /// As in `INSERT ... SELECT`, outputs meet columns by position, and their names mean nothing.
    fn output(&mut self) -> Result<Expr> {
        let output = self.expr()?;
        self.after("AS", |reader| reader.label())?;
        Ok(output)
    }

    fn options(&mut self) -> Result<Options> {
        let at = self.here();
        let given = self.list(|reader| {
            let (at, option) = (reader.here(), reader.storage_option()?);
            Ok((at, option.name, option.value))
        });
        let hide = |refusal: Refusal| Refusal::syntax(refusal.at, "syntax error: write (name = 'value', ...)");
        Ok(Options { at, given: given.map_err(hide)? })
    }
}

impl Options {
    fn allow(&self, known: &[&str]) -> Result<()> {
        for (position, (at, name, _)) in self.given.iter().enumerate() {
            let message = match name.as_str() {
                "password" => "a password would be stored: put it in a file in each datanode's --secrets-dir, and \
                               name that file with password_secret"
                    .to_owned(),
                _ if !known.contains(&name.as_str()) => format!("unknown option {name}: use {}", known.join(", ")),
                _ if self.given[..position].iter().any(|(_, earlier, _)| earlier == name) => {
                    format!("option {name} is given twice: remove one")
                }
                _ => continue,
            };
            return Err(Refusal::syntax(*at, message));
        }
        Ok(())
    }

    fn get(&self, wanted: &str) -> Option<(Location, &str)> {
        self.given.iter().find(|(_, name, _)| name == wanted).map(|(at, _, value)| (*at, value.as_str()))
    }

    fn require(&self, name: &str) -> Result<(Location, &str)> {
        self.get(name).ok_or_else(|| Refusal::syntax(self.at, format!("option {name} is missing: add it")))
    }

    fn checked<E: ToString>(&self, name: &str, check: fn(&str) -> Result<(), E>) -> Result<Option<String>> {
        let Some((at, value)) = self.get(name) else { return Ok(None) };
        check(value).map_err(|error| Refusal::syntax(at, error.to_string()))?;
        Ok(Some(value.to_owned()))
    }

    fn connector(&self, known: &[&'static str]) -> Result<&'static str> {
        let (at, value) = self.require("connector")?;
        let found = known.iter().find(|connector| connector.eq_ignore_ascii_case(value));
        found.copied().ok_or_else(|| Refusal::syntax(at, format!("connector must be '{}'", known.join("' or '"))))
    }

    fn connection(&self) -> Result<Connection> {
        self.require("url")?;
        let url = self.checked("url", check_url)?.unwrap_or_default();
        Ok(Connection { url, password_secret: self.checked("password_secret", check_secret_name)? })
    }

    fn outside_target(&self) -> Result<SinkTarget> {
        let is_file = self.connector(&["jsonl", "postgres"])? == "jsonl";
        self.allow(if is_file { JSONL_OPTIONS } else { POSTGRES_OPTIONS })?;
        let auto_refresh_schema = match self.get("auto_refresh_schema") {
            Some((at, value)) => {
                boolean(value).ok_or_else(|| Refusal::syntax(at, "auto_refresh_schema must be true or false"))?
            }
            None => false,
        };
        if is_file {
            return Ok(SinkTarget::Jsonl { path: self.require("path")?.1.to_owned(), auto_refresh_schema });
        }
        let (connection, (at, table)) = (self.connection()?, self.require("table")?);
        Ok(SinkTarget::Postgres { connection, table: external_name(at, table)?, auto_refresh_schema })
    }
}

fn external_name(at: Location, text: &str) -> Result<ExternalName> {
    text.parse().map_err(|_| Refusal::syntax(at, "write the other server's table as 'table' or 'schema.table'"))
}
