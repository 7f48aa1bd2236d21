//! Databases and schemas, and the statements that apply to any object: `DROP` and `COMMENT ON`.

use metasrv_catalog::{
    Comment, CommentTarget, CreateDatabase, CreateSchema, DropDatabase, DropObjects, DropSchema, PurgeScope,
    PurgeTable, Task, UndropTable,
};
use metasrv_types::SchemaName;
use sqlparser::tokenizer::Token;

use super::words::Words;
use super::{OWNERS_IGNORED, Reader};
use crate::error::{Refusal, Result};

#[rustfmt::skip]
const DATABASE_OPTIONS: &[&str] = &[
    "OWNER", "ENCODING", "LOCALE", "LC_COLLATE", "LC_CTYPE", "ICU_LOCALE", "ICU_RULES", "BUILTIN_LOCALE",
    "LOCALE_PROVIDER", "COLLATION_VERSION", "TABLESPACE", "STRATEGY", "CONNECTION LIMIT", "ALLOW_CONNECTIONS",
    "IS_TEMPLATE", "OID", "TEMPLATE",
];

/// Whether the option leaves text as metasrv stores and compares it.
fn is_neutral(option: &str, value: &str) -> bool {
    let is_among = |known: &[&str]| known.iter().any(|known| known.eq_ignore_ascii_case(value));
    match option {
        "ENCODING" => is_among(&["default", "UTF8", "UTF-8", "unicode"]),
        "LOCALE" | "LC_COLLATE" | "LC_CTYPE" | "BUILTIN_LOCALE" => {
            is_among(&["default", "C", "POSIX", "C.UTF-8", "C.utf8"])
        }
        "LOCALE_PROVIDER" => !is_among(&["icu"]),
        "ICU_LOCALE" | "ICU_RULES" => false,
        _ => true,
    }
}

impl Reader<'_, '_> {
    pub(super) fn create_database(&mut self) -> Result<Task> {
        let (if_not_exists, name) = (self.eat("IF NOT EXISTS"), self.database_name()?);
        self.eat("WITH");
        let fleet = self.consume_token(&Token::LParen) && self.fleet_option()?;
        while let Some(option) = DATABASE_OPTIONS.iter().find(|option| self.eat(option)) {
            self.warn(format!("{option} of a database is ignored"));
            let _ = self.consume_token(&Token::Eq);
            let (at, value) = (self.here(), self.parameter_value()?);
            if !is_neutral(option, &value) {
                let refusal = Refusal::unsupported(at, format_args!("a database with this {option}"));
                return Err(refusal.hint("its text is UTF-8 and compares by bytes, so give columns a COLLATE"));
            }
            if *option == "TEMPLATE" && !["template0", "template1", "default"].contains(&value.as_str()) {
                return Err(Refusal::unsupported(at, "copying a database with TEMPLATE"));
            }
        }
        Ok(Task::CreateDatabase(CreateDatabase { name, if_not_exists, fleet }))
    }

    /// Reads `fleet [= true | false])`.
    fn fleet_option(&mut self) -> Result<bool> {
        let at = self.here();
        let is_named = self.eat("FLEET");
        let value = if self.consume_token(&Token::Eq) { self.parameter_value()? } else { "true".to_owned() };
        match super::boolean(&value) {
            Some(fleet) if is_named && self.consume_token(&Token::RParen) => Ok(fleet),
            _ => Err(Refusal::syntax(at, "the only option of a database in parentheses is: fleet = true")),
        }
    }

    fn database_name(&mut self) -> Result<String> {
        if self.sees("DEFAULT") { self.label() } else { self.name() }
    }

    fn schema_name(&mut self) -> Result<SchemaName> {
        let mut parts = self.dotted_name(2)?;
        let schema = parts.pop().unwrap_or_default();
        Ok(SchemaName { database: parts.pop().unwrap_or_else(|| self.session.database.to_owned()), schema })
    }

    pub(super) fn create_schema(&mut self) -> Result<Task> {
        let if_not_exists = self.eat("IF NOT EXISTS");
        // Without a name of its own, a schema takes its owner's.
        let named_after_owner = self.eat("AUTHORIZATION");
        let name = self.schema_name()?;
        if named_after_owner || self.after("AUTHORIZATION", |reader| reader.label())?.is_some() {
            self.session.warn(self.start, OWNERS_IGNORED);
        }
        if self.sees("CREATE") || self.sees("GRANT") {
            let message = "syntax error: end CREATE SCHEMA with a semicolon, and create its objects one by one";
            return Err(Refusal::syntax(self.here(), message));
        }
        Ok(Task::CreateSchema(CreateSchema { name, if_not_exists }))
    }

    pub(super) fn drop(&mut self) -> Result<Task> {
        if self.eat("TABLE") {
            let mut tables = self.drop_objects()?;
            if !self.eat("PURGE") {
                return Ok(Task::DropTable(tables));
            }
            tables.cascade = tables.cascade || self.cascade();
            Ok(Task::PurgeTable(PurgeTable { tables, scope: PurgeScope::Live }))
        } else if self.eat("INDEX") {
            self.ignore_concurrently();
            self.drop_objects().map(Task::DropIndex)
        } else if self.eat("SEQUENCE") {
            self.drop_objects().map(Task::DropSequence)
        } else if self.eat("TYPE") {
            self.drop_objects().map(Task::DropEnum)
        } else if self.eat("SOURCE") {
            self.drop_objects().map(Task::DropSource)
        } else if self.eat("SINK") {
            self.drop_objects().map(Task::DropSink)
        } else if self.eat("SCHEMA") {
            let (if_exists, names) = (self.eat("IF EXISTS"), self.comma_separated(Self::schema_name)?);
            Ok(Task::DropSchema(DropSchema { names, if_exists, cascade: self.cascade() }))
        } else if self.eat("DATABASE") {
            self.drop_database()
        } else {
            Err(self.other_object("DROP"))
        }
    }

    pub(super) fn undrop_table(&mut self) -> Result<Task> {
        self.expect("TABLE")?;
        let name = self.qualified_name()?;
        Ok(Task::UndropTable(UndropTable { name, to: self.after("AS", |parser| parser.name())? }))
    }

    pub(super) fn purge_table(&mut self) -> Result<Task> {
        self.expect("TABLE")?;
        let (if_exists, names) = (self.eat("IF EXISTS"), self.comma_separated(Self::qualified_name)?);
        let tables = DropObjects { names, if_exists, cascade: false };
        Ok(Task::PurgeTable(PurgeTable { tables, scope: PurgeScope::Dropped }))
    }

    fn drop_objects(&mut self) -> Result<DropObjects> {
        let (if_exists, names) = (self.eat("IF EXISTS"), self.comma_separated(Self::qualified_name)?);
        Ok(DropObjects { names, if_exists, cascade: self.cascade() })
    }

    fn drop_database(&mut self) -> Result<Task> {
        let (if_exists, name) = (self.eat("IF EXISTS"), self.database_name()?);
        if self.eat("WITH") || self.sees_token(&Token::LParen) {
            self.list(|reader| reader.expect("FORCE"))?;
            self.warn("FORCE is ignored: a database has no sessions to end");
        }
        Ok(Task::DropDatabase(DropDatabase { name, if_exists, cascade: self.cascade() }))
    }

    pub(super) fn comment(&mut self) -> Result<Task> {
        let target = self.comment_target()?;
        self.expect("IS")?;
        let text = if self.eat("NULL") { None } else { Some(self.string()?) };
        Ok(Task::Comment(Comment { target, text }))
    }

    fn comment_target(&mut self) -> Result<CommentTarget> {
        if self.eat("TABLE") {
            self.qualified_name().map(CommentTarget::Table)
        } else if self.eat("COLUMN") {
            self.column_reference().map(|(table, column)| CommentTarget::Column { table, column })
        } else if self.eat("CONSTRAINT") {
            let constraint = self.name()?;
            self.expect("ON")?;
            if self.sees("DOMAIN") && !self.sees("DOMAIN IS") {
                return Err(self.other_object("COMMENT ON a constraint of a"));
            }
            Ok(CommentTarget::Constraint { constraint, table: self.qualified_name()? })
        } else if self.eat("INDEX") {
            self.qualified_name().map(CommentTarget::Index)
        } else if self.eat("SEQUENCE") {
            self.qualified_name().map(CommentTarget::Sequence)
        } else if self.eat("TYPE") {
            self.qualified_name().map(CommentTarget::Enum)
        } else if self.eat("SCHEMA") {
            self.schema_name().map(CommentTarget::Schema)
        } else if self.eat("DATABASE") {
            self.database_name().map(CommentTarget::Database)
        } else {
            Err(self.other_object("COMMENT ON"))
        }
    }
}
