//! The objects that unsupported statements would have created. A statement that needs one is unsupported too, so that
//! skipping a materialized view also skips the index on it.
//!
//! Only this script is known here. An object that an earlier script skipped is refused by the planner, as unknown.

use std::collections::BTreeMap;
use std::fmt;

use metasrv_catalog::{AlterAction, ColumnAction, CommentTarget, ConstraintKind, IndexTarget, Task};
use metasrv_types::{DEFAULT_SCHEMA, Expr, QualifiedName, SEARCHED_SCHEMA, quote_identifier};

use super::Reader;
use super::words::Words;
use crate::ProblemKind;
use crate::error::{Refusal, Result};

/// Each object, with the line of the statement that would have created it.
pub(super) type Missing = BTreeMap<Object, u64>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Object {
    /// A table, view, index, sequence or type. They share one namespace.
    Named(QualifiedName),
    Function(QualifiedName),
    Column(QualifiedName, String),
    Constraint(QualifiedName, String),
}

impl Object {
    /// The object in each schema of the path if it was named without one, and else only itself.
    fn in_schemas(&self, path: &[String]) -> Vec<Self> {
        let placed = |schema: &String| {
            let mut object = self.clone();
            let (Self::Named(name) | Self::Function(name) | Self::Column(name, _) | Self::Constraint(name, _)) =
                &mut object;
            (name.schema == SEARCHED_SCHEMA).then(|| name.schema.clone_from(schema))?;
            Some(object)
        };
        let objects: Vec<_> = path.iter().map_while(placed).collect();
        if objects.is_empty() { vec![self.clone()] } else { objects }
    }
}

#[rustfmt::skip]
const MODIFIERS: &[&str] = &[
    "OR REPLACE", "GLOBAL", "LOCAL", "TEMP", "TEMPORARY", "UNLOGGED", "MATERIALIZED", "RECURSIVE", "FOREIGN", "UNIQUE",
];
const NAMED_KINDS: &[&str] = &["TABLE", "VIEW", "SEQUENCE", "TYPE", "DOMAIN"];

impl Reader<'_, '_> {
    /// Refuses a parsed statement that needs a missing object, and notes what is missing after the statement.
    pub(super) fn track_missing(&mut self, parsed: Result<Option<Task>>) -> Result<Option<Task>> {
        let named = self.session.names_read.take();
        let needed = match &parsed {
            Ok(Some(task)) if !self.session.missing.is_empty() => self.needed(task, named),
            Err(Refusal { kind: ProblemKind::Unsupported, .. }) => Vec::new(),
            _ => return parsed,
        };
        // Which schema of the search path has a name is not known here, so a name is taken to be in any.
        let settings = self.session.settings.clone();
        let needed: Vec<_> = needed.iter().flat_map(|object| object.in_schemas(&settings.search_path)).collect();
        let created =
            self.created().into_iter().flat_map(|it| it.in_schemas(&settings.search_path).into_iter().take(1));
        let (created, at): (Vec<_>, _) = (created.collect(), self.start);
        let missing = &mut self.session.missing;
        let mut lacking = needed.iter().filter(|object| !created.contains(object));
        let parsed = match lacking.find_map(|object| missing.get_key_value(object)) {
            Some((object, line)) => {
                Err(Refusal::unsupported(at, format_args!("it needs {object} from line {line}, which")))
            }
            None => parsed,
        };
        for object in created {
            if parsed.is_ok() {
                missing.remove(&object);
            } else {
                missing.insert(object, at.line);
            }
        }
        parsed
    }

    /// Reads the statement again from its start, only far enough to find the names that it introduces.
    fn created(&mut self) -> Vec<Object> {
        while self.index() > 0 {
            self.prev_token();
        }
        let mut created = Vec::new();
        // The grammar of an unsupported statement is not known, so an error only ends the search.
        let _ = self.read_created(&mut created);
        created
    }

    fn read_created(&mut self, created: &mut Vec<Object>) -> Result<()> {
        if self.eat_any(&["SELECT", "WITH"]) {
            while !self.at_end() && !self.eat_any(&["INSERT", "MERGE"]) {
                if self.eat("INTO") {
                    while self.eat_any(MODIFIERS) || self.eat("TABLE") {}
                    created.push(Object::Named(self.qualified_name()?));
                }
                self.advance_token();
            }
            return Ok(());
        }
        let Some(creates) = self.choose(&[("CREATE", true), ("ALTER", false)]) else { return Ok(()) };
        while self.eat_any(MODIFIERS) {}
        if creates && self.eat("FUNCTION") {
            created.push(Object::Function(self.qualified_name()?));
        } else if creates && self.eat("INDEX") {
            self.eat("CONCURRENTLY");
            self.eat("IF NOT EXISTS");
            let name = self.name()?;
            self.expect("ON")?;
            created.push(Object::Named(QualifiedName { name, ..self.relation()? }));
        } else if self.eat_any(NAMED_KINDS) || self.eat("INDEX") {
            self.eat_any(&["IF NOT EXISTS", "IF EXISTS"]);
            let name = self.relation()?;
            if !creates {
                return self.read_added(&name, created);
            }
            created.push(Object::Named(name));
        }
        Ok(())
    }

    /// The new names in the actions of an `ALTER` of `owner`.
    fn read_added(&mut self, owner: &QualifiedName, created: &mut Vec<Object>) -> Result<()> {
        let sibling = |name| Object::Named(QualifiedName { name, ..owner.clone() });
        while !self.at_end() {
            if self.eat("RENAME TO") {
                created.push(sibling(self.name()?));
            } else if self.eat("SET SCHEMA") {
                created.push(Object::Named(QualifiedName { schema: self.name()?, ..owner.clone() }));
            } else if self.eat("SEQUENCE NAME") {
                created.extend(self.dotted_name(3)?.pop().map(sibling));
            } else if self.eat("RENAME") {
                let is_constraint = self.choose(&[("CONSTRAINT", true), ("COLUMN", false)]) == Some(true);
                self.name()?;
                self.expect("TO")?;
                let member = if is_constraint { Object::Constraint } else { Object::Column };
                created.push(member(owner.clone(), self.name()?));
            } else if self.eat("ADD CONSTRAINT") {
                created.push(Object::Constraint(owner.clone(), self.name()?));
            } else if !self.eat("ADD") {
                self.advance_token();
            } else if !self.sees_table_constraint() && !self.sees("GENERATED") {
                self.eat("COLUMN");
                self.eat("IF NOT EXISTS");
                created.push(Object::Column(owner.clone(), self.label()?));
            }
        }
        Ok(())
    }

    /// `named` are the tables, types and the like that the statement names.
    ///
    /// A table is usable without the functions in its definition, so those do not count, nor do defaults.
    fn needed(&self, task: &Task, named: Vec<QualifiedName>) -> Vec<Object> {
        let mut needed: Vec<_> = named.into_iter().map(Object::Named).collect();
        let mut needs = Needs::default();
        let table = match task {
            Task::CreateIndex(create) => {
                for key in &create.index.keys {
                    match &key.target {
                        IndexTarget::Column(name) => needs.columns.push(name),
                        IndexTarget::Expression(expr) => needs.exprs.push(expr),
                    }
                }
                needs.add_columns(&create.index.include);
                needs.exprs.extend(create.index.predicate.as_deref());
                &create.table
            }
            Task::AlterTable(alter) => {
                alter.actions.iter().for_each(|action| needs.add_action(action));
                &alter.name
            }
            Task::Insert(insert) => {
                needs.add_columns(&insert.columns);
                needs.exprs.extend(insert.rows.iter().flatten().flatten());
                &insert.table
            }
            Task::Update(update) => {
                needs.add_columns(update.assignments.iter().map(|(column, _)| column));
                needs.exprs.extend(update.assignments.iter().flat_map(|(_, value)| value).chain(&update.filter));
                &update.table
            }
            Task::Comment(comment) => match &comment.target {
                CommentTarget::Column { table, column } => {
                    needs.columns.push(column);
                    table
                }
                CommentTarget::Constraint { table, constraint } => {
                    needs.constraints.push(constraint);
                    table
                }
                _ => return needed,
            },
            _ => return needed,
        };
        for expr in needs.exprs {
            expr.walk(&mut |node| match node {
                Expr::Column(name) => needs.columns.push(name),
                Expr::Function { schema, name, .. } => {
                    let schema = schema.as_deref().or(self.session.schema.as_deref()).unwrap_or(DEFAULT_SCHEMA);
                    needed.push(Object::Function(QualifiedName::new(self.session.database, schema, name)));
                }
                _ => {}
            });
        }
        needed.extend(needs.columns.into_iter().map(|name| Object::Column(table.clone(), name.into())));
        needed.extend(needs.constraints.into_iter().map(|name| Object::Constraint(table.clone(), name.into())));
        needed
    }
}

/// What a statement uses within its own table.
#[derive(Default)]
struct Needs<'a> {
    columns: Vec<&'a str>,
    constraints: Vec<&'a str>,
    exprs: Vec<&'a Expr>,
}

impl<'a> Needs<'a> {
    fn add_columns(&mut self, names: impl IntoIterator<Item = &'a String>) {
        self.columns.extend(names.into_iter().map(String::as_str));
    }

    fn add_action(&mut self, action: &'a AlterAction) {
        match action {
            AlterAction::AlterColumn { name, action: ColumnAction::SetType { using: Some(using), .. } } => {
                self.columns.push(name);
                self.exprs.push(using);
            }
            AlterAction::AlterColumn { name, .. }
            | AlterAction::DropColumn { name, .. }
            | AlterAction::RenameColumn { from: name, .. } => self.columns.push(name),
            AlterAction::DropConstraint { name, .. }
            | AlterAction::ValidateConstraint { name }
            | AlterAction::AlterConstraint { name, .. }
            | AlterAction::EnforceConstraint { name, .. }
            | AlterAction::RenameConstraint { from: name, .. } => self.constraints.push(name),
            AlterAction::AddConstraint(constraint) => match &constraint.kind {
                ConstraintKind::PrimaryKey(key) | ConstraintKind::Unique(key) => self.add_columns(&key.columns),
                ConstraintKind::ForeignKey(key) => self.add_columns(&key.columns),
                ConstraintKind::Check(check) => self.exprs.push(check),
            },
            _ => {}
        }
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => name.fmt(f),
            Self::Function(name) => write!(f, "function {name}"),
            Self::Column(table, name) => write!(f, "column {} of {table}", quote_identifier(name)),
            Self::Constraint(table, name) => write!(f, "constraint {} of {table}", quote_identifier(name)),
        }
    }
}
