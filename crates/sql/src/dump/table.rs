//! One table as SQL, with its constraints, indexes and comments.

use metasrv_catalog::{
    Column, Constraint, ConstraintKind, Deferral, ForeignKey, Identity, Index, IndexKey, IndexMethod, IndexTarget, Key,
    ReferentialAction, StorageOption, Table,
};
use metasrv_types::{DEFAULT_SCHEMA, Expr, QualifiedName, quote_identifier, quote_literal};

use super::{Dialect, Dump, Section, list, local, sequence_options};

impl Dump<'_> {
    pub(super) fn table(&mut self, table: &Table) {
        let name = local(&table.name);
        self.comment(format_args!("TABLE {name}"), &table.comment);
        let mut elements: Vec<_> = table.columns.iter().map(|column| self.column(&name, column)).collect();
        elements.extend(self.constraints(table));
        match (table.time_index.as_deref().map(quote_identifier), self.dialect) {
            (Some(column), Dialect::Metasrv) => elements.push(format!("TIME INDEX ({column})")),
            (Some(column), Dialect::Postgres) => {
                self.add(Section::TimeIndexes, &format!("CREATE INDEX ON {name} ({column})"))
            }
            (None, _) => {}
        }
        let body = elements.iter().map(|element| format!("\n    {element}")).collect::<Vec<_>>().join(",");
        let statement = match self.dialect {
            Dialect::Metasrv => {
                let has_own_rule = !table.partition.is_single() && table.physical.is_none();
                let partition = when(has_own_rule, &format!(" {}", table.partition));
                let feed = self.feed(table).unwrap_or_default();
                format!("CREATE TABLE {name} ({body}\n){feed}{partition}{}", table_options(table))
            }
            Dialect::Postgres => {
                // PostgreSQL lets no logged table refer to an unlogged one.
                let unlogged =
                    table.wal.skip_wal && self.catalog.referrers(&table.name).all(|other| other.id == table.id);
                format!("CREATE{} TABLE {name} ({body}\n)", when(unlogged, " UNLOGGED"))
            }
        };
        self.add(if table.physical.is_some() { Section::LogicalTables } else { Section::Tables }, &statement);

        let mut indexes: Vec<_> = table.indexes.iter().collect();
        indexes.sort_by_key(|index| &index.name);
        for index in indexes {
            self.add(Section::Indexes, &create_index(&name, index));
            self.index_comment(&table.name, &index.name, &index.comment);
        }
    }

    fn column(&mut self, table: &str, column: &Column) -> String {
        let Column { id: _, name, data_type, not_null, not_null_name, default, identity, collation, comment } = column;
        let name = quote_identifier(name);
        self.comment(format_args!("COLUMN {table}.{name}"), comment);
        let mut text = format!("{name} {data_type}{}", named(" COLLATE ", collation));
        if *not_null {
            text += &format!("{} NOT NULL", named(" CONSTRAINT ", not_null_name));
        }
        if let Some(sequence) = column.identity_sequence().and_then(|name| self.catalog.sequence(name)) {
            let kind = if *identity == Some(Identity::Always) { "ALWAYS" } else { "BY DEFAULT" };
            let (sequence, options) = (local(&sequence.name), sequence_options(sequence));
            text += &format!(" GENERATED {kind} AS IDENTITY (SEQUENCE NAME {sequence}{options})");
        } else if let Some(default) = default {
            let clause = format!(" DEFAULT {}", with_schemas(default).to_default_sql());
            if self.uses_identity(default) {
                self.add(Section::Alterations, &format!("ALTER TABLE {table} ALTER COLUMN {name} SET{clause}"));
            } else {
                text += &clause;
            }
        }
        text
    }

    /// The sequence of an identity column exists only once its table does.
    fn uses_identity(&self, expr: &Expr) -> bool {
        expr.sequences()
            .into_iter()
            .filter_map(|name| self.catalog.sequence(name))
            .any(|sequence| sequence.is_identity())
    }

    /// Returns the constraints that can stand in `CREATE TABLE`, and adds statements for the others.
    fn constraints(&mut self, table: &Table) -> Vec<String> {
        let table_name = local(&table.name);
        let mut constraints: Vec<_> = table.constraints.iter().collect();
        constraints.sort_by_key(|constraint| (!constraint.is_primary_key(), &constraint.name));
        let (mut inline, mut keys) = (Vec::new(), Vec::new());
        for whole @ Constraint { name, kind, not_valid, comment, .. } in constraints {
            let later = match kind {
                ConstraintKind::ForeignKey(_) => Some(Section::ForeignKeys),
                ConstraintKind::Check(check) => {
                    (*not_valid || self.uses_identity(check)).then_some(Section::Alterations)
                }
                ConstraintKind::PrimaryKey(key) | ConstraintKind::Unique(key) => {
                    self.index_comment(&table.name, name, &key.index_comment);
                    // Within one statement, keys on the same columns would be merged.
                    let repeated = keys.contains(&&key.columns);
                    keys.push(&key.columns);
                    repeated.then_some(Section::Alterations)
                }
            };
            let name = quote_identifier(name);
            let text = format!("CONSTRAINT {name} {}{}", constraint(kind), whole.exemption());
            match later {
                Some(section) => self.add(section, &format!("ALTER TABLE {table_name} ADD {text}")),
                None => inline.push(text),
            }
            self.comment(format_args!("CONSTRAINT {name} ON {table_name}"), comment);
        }
        inline
    }

    fn index_comment(&mut self, table: &QualifiedName, index: &str, comment: &Option<String>) {
        self.comment(format_args!("INDEX {}.{}", quote_identifier(&table.schema), quote_identifier(index)), comment);
    }
}

fn table_options(table: &Table) -> String {
    let physical =
        table.physical.iter().map(|host| format!("on_physical_table = {}", quote_literal(&local(&host.name))));
    let options = list(physical.chain(table.wal.skip_wal.then(|| "skip_wal = true".to_owned())));
    when(!options.is_empty(), &format!(" WITH ({options})"))
}

/// `nextval('name'::text)` keeps its name as written, perhaps under a search path that the dump's reader lacks.
fn with_schemas(default: &Expr) -> Expr {
    let mut default = default.clone();
    default.walk_mut(&mut |expr| {
        if let Expr::NextValText { sequence, written } = expr
            && sequence.schema != DEFAULT_SCHEMA
        {
            *written = local(sequence);
        }
    });
    default
}

fn constraint(kind: &ConstraintKind) -> String {
    match kind {
        ConstraintKind::PrimaryKey(primary) => key("PRIMARY KEY", primary),
        ConstraintKind::Unique(unique) => key("UNIQUE", unique),
        ConstraintKind::Check(condition) => format!("CHECK ({condition})"),
        ConstraintKind::ForeignKey(key) => foreign_key(key),
    }
}

fn key(kind: &str, key: &Key) -> String {
    let Key { columns, include, nulls_not_distinct, deferral, storage, index_comment: _ } = key;
    [
        kind.to_owned(),
        when(*nulls_not_distinct, " NULLS NOT DISTINCT"),
        names(" ", columns),
        names(" INCLUDE ", include),
        storage_options(storage),
        deferral_clause(*deferral),
    ]
    .concat()
}

fn foreign_key(key: &ForeignKey) -> String {
    let ForeignKey {
        columns,
        referenced_table,
        referenced_columns,
        referenced_key: _,
        match_full,
        on_update,
        on_delete,
        on_delete_columns,
        deferral,
    } = key;
    let action = |event, action| match action {
        ReferentialAction::NoAction => String::new(),
        ReferentialAction::Restrict => format!(" ON {event} RESTRICT"),
        ReferentialAction::Cascade => format!(" ON {event} CASCADE"),
        ReferentialAction::SetNull => format!(" ON {event} SET NULL"),
        ReferentialAction::SetDefault => format!(" ON {event} SET DEFAULT"),
    };
    [
        names("FOREIGN KEY ", columns),
        format!(" REFERENCES {}", local(referenced_table)),
        names(" ", referenced_columns),
        when(*match_full, " MATCH FULL"),
        action("UPDATE", *on_update),
        action("DELETE", *on_delete),
        names(" ", on_delete_columns),
        deferral_clause(*deferral),
    ]
    .concat()
}

fn create_index(table: &str, index: &Index) -> String {
    let Index {
        id: _,
        name,
        unique,
        method,
        keys,
        include,
        nulls_not_distinct,
        storage,
        predicate,
        validated: _,
        comment: _,
    } = index;
    [
        format!("CREATE{} INDEX {} ON {table}", when(*unique, " UNIQUE"), quote_identifier(name)),
        when(*method != IndexMethod::Btree, &format!(" USING {}", method.name())),
        format!(" ({})", list(keys.iter().map(index_key))),
        names(" INCLUDE ", include),
        when(*nulls_not_distinct, " NULLS NOT DISTINCT"),
        storage_options(storage),
        predicate.as_ref().map(|predicate| format!(" WHERE {predicate}")).unwrap_or_default(),
    ]
    .concat()
}

fn index_key(IndexKey { target, collation, operator_class, descending, nulls_first }: &IndexKey) -> String {
    [
        match target {
            IndexTarget::Column(name) => quote_identifier(name).into_owned(),
            IndexTarget::Expression(expr) => format!("({expr})"),
        },
        named(" COLLATE ", collation),
        named(" ", operator_class),
        when(*descending, " DESC"),
        when(*nulls_first == Some(true), " NULLS FIRST"),
        when(*nulls_first == Some(false), " NULLS LAST"),
    ]
    .concat()
}

fn deferral_clause(deferral: Deferral) -> String {
    when(deferral != Deferral::NotDeferrable, " DEFERRABLE")
        + &when(deferral == Deferral::InitiallyDeferred, " INITIALLY DEFERRED")
}

fn storage_options(options: &[StorageOption]) -> String {
    let option = |StorageOption { name, value }: &_| format!("{} = {}", quote_identifier(name), quote_literal(value));
    when(!options.is_empty(), &format!(" WITH ({})", list(options.iter().map(option))))
}

pub(super) fn when(condition: bool, text: &str) -> String {
    if condition { text.to_owned() } else { String::new() }
}

/// `lead` and a name, or nothing.
fn named(lead: &str, name: &Option<impl AsRef<str>>) -> String {
    name.as_ref().map(|name| format!("{lead}{}", quote_identifier(name.as_ref()))).unwrap_or_default()
}

/// `lead` and names in parentheses, or nothing if there are none.
pub(super) fn names(lead: &str, names: &[String]) -> String {
    when(!names.is_empty(), &format!("{lead}({})", list(names.iter().map(|name| quote_identifier(name).into_owned()))))
}
