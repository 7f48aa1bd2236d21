//! New columns: their types and defaults, and the sequences of serial and identity columns.

use metasrv_catalog::{
    Column, ColumnDefinition, IdentityDefinition, MAX_TABLE_COLUMNS, SequenceOptions, SequenceOwner,
};
use metasrv_types::{ColumnId, DataType, Expr, QualifiedName, TableId, TypeName};

use super::draft::column_of;
use super::error::{Result, refuse};
use super::expression::resolve_collation;
use super::naming::{Generated, check_name};
use super::{PlanError, Planner};

const SYSTEM_COLUMNS: [&str; 6] = ["cmax", "cmin", "ctid", "tableoid", "xmax", "xmin"];
/// `COLLATE "default"` says nothing.
const DEFAULT_COLLATION: &str = "default";

impl Planner<'_> {
    pub(super) fn add_column(&mut self, table: TableId, definition: &ColumnDefinition) -> Result {
        let current = self.draft.table(table);
        self.check_new_column_name(table, &definition.name)?;
        if current.last_column_id as usize >= MAX_TABLE_COLUMNS {
            let name = &current.name;
            refuse!(TooLarge, "table {name} would have more than {MAX_TABLE_COLUMNS} columns, dropped ones included");
        }
        self.define_column(table, definition)
            .map_err(|error| error.about(column_of(&self.draft.table(table).name, &definition.name)))
    }

    pub(super) fn check_new_column_name(&self, table: TableId, name: &str) -> Result {
        let table = self.draft.table(table);
        check_name("column", name).map_err(|error| error.about(format_args!("table {}", table.name)))?;
        if SYSTEM_COLUMNS.contains(&name) {
            refuse!(Invalid, "{} has the name of a system column. Choose another", column_of(&table.name, name));
        }
        match table.column(name) {
            None => Ok(()),
            Some(_) if self.draft.catalog.table_by_id(table.id).is_none() => {
                refuse!(Invalid, "{} is specified more than once", column_of(&table.name, name))
            }
            Some(_) => refuse!(AlreadyExists, "{} already exists", column_of(&table.name, name)),
        }
    }

    fn define_column(&mut self, table: TableId, definition: &ColumnDefinition) -> Result {
        let serial = serial_type(&definition.data_type)?;
        check_clauses(definition, serial.is_some())?;
        let current = self.draft.table(table);
        let data_type = match &serial {
            Some(integer) => integer.clone(),
            None => self.resolve_type(&current.name.database, &definition.data_type)?,
        };
        let default = definition.default.as_ref().map(|expr| self.resolve_default(table, &data_type, expr));
        definition.not_null_name.iter().try_for_each(|name| self.claim_constraint_name(table, name, false))?;
        let column = Column {
            not_null: definition.nullable == Some(false) || serial.is_some() || definition.identity.is_some(),
            not_null_name: definition
                .not_null_name
                .as_ref()
                .filter(|_| definition.nullable == Some(false))
                .map(Into::into),
            default: default.transpose()?.flatten(),
            collation: column_collation(definition.collation.as_deref(), &data_type)?.map(Into::into),
            ..Column::new(ColumnId(current.last_column_id + 1), &definition.name, data_type)
        };
        let edited = self.draft.table_mut(table);
        edited.last_column_id = column.id.0;
        edited.columns.push(column);
        match &definition.identity {
            Some(identity) => self.add_identity(table, &definition.name, identity),
            None if serial.is_some() => self.add_column_sequence(table, &definition.name, None),
            None => Ok(()),
        }
    }

    /// The default to store. As in PostgreSQL, `NULL` is one only where the type's modifier wraps it in a cast.
    pub(super) fn resolve_default(
        &self,
        table: TableId,
        data_type: &DataType,
        expr: &Expr,
    ) -> Result<Option<Box<Expr>>> {
        let mut expr = self.resolve_expr(&self.draft.table(table).name.database, expr)?;
        self.pin_literals(&mut expr, &[], Some(data_type))?;
        if !expr.columns().is_empty() {
            refuse!(Invalid, "a default cannot refer to a column. If it is meant as text, put it in single quotes");
        }
        match expr.check(&[], Some(data_type)) {
            Err(error) if error.is_unsupported() => {
                refuse!(Unsupported, "its default: {error}. Use a simpler default, or have writers give the value")
            }
            checked => checked.map_err(|error| PlanError::from(error).about("its default"))?,
        }
        Ok((expr != Expr::Null || *data_type != data_type.unconstrained()).then(|| Box::new(expr)))
    }

    pub(super) fn add_identity(&mut self, table: TableId, column: &str, identity: &IdentityDefinition) -> Result {
        check_identity_type(&self.draft.column(table, column)?.data_type)?;
        check_identity_options(&identity.options)?;
        self.add_column_sequence(table, column, Some(identity))?;
        self.draft.column_mut(table, column)?.identity = Some(identity.kind);
        Ok(())
    }

    /// Makes a sequence that the column owns and takes its default from.
    fn add_column_sequence(&mut self, table: TableId, column: &str, identity: Option<&IdentityDefinition>) -> Result {
        let table_name = self.draft.table(table).name.clone();
        let name: QualifiedName = table_name.sibling(match identity.and_then(|found| found.sequence_name.clone()) {
            Some(name) => name,
            None => self.generate_name(&table_name, &[column.to_owned()], Generated::Sequence),
        });
        self.claim_relation_name("sequence", &name)?;
        let owning = self.draft.column(table, column)?;
        let owner = SequenceOwner { table, column: owning.id, identity: identity.is_some() };
        let options = identity.map(|identity| identity.options.clone()).unwrap_or_default();
        let options = SequenceOptions { data_type: Some(owning.data_type.type_name()), ..options };
        let sequence = self.add_sequence(&name, &options)?;
        self.draft.sequence_mut(sequence).owner = Some(owner);
        self.draft.column_mut(table, column)?.default = Some(Box::new(Expr::next_val(name)));
        self.draft.check_size()
    }
}

pub(super) fn column_collation(collation: Option<&str>, data_type: &DataType) -> Result<Option<String>> {
    Ok(resolve_collation(collation, Some(data_type))?.filter(|collation| collation != DEFAULT_COLLATION))
}

pub(super) fn check_identity_type(data_type: &DataType) -> Result {
    if !data_type.is_integer() {
        refuse!(Invalid, "an identity column must be smallint, integer or bigint, not {data_type}");
    }
    Ok(())
}

pub(super) fn check_identity_options(options: &SequenceOptions) -> Result {
    if options.data_type.is_some() || options.owned_by.is_some() {
        refuse!(Invalid, "an identity takes its type and owner from its column. Remove AS and OWNED BY");
    }
    Ok(())
}

/// The integer type that `serial` or one of its kin stands for.
fn serial_type(name: &TypeName) -> Result<Option<DataType>> {
    let integer = match name.name.as_str() {
        _ if name.schema.is_some() => return Ok(None),
        "smallserial" | "serial2" => DataType::SmallInt,
        "serial" | "serial4" => DataType::Integer,
        "bigserial" | "serial8" => DataType::BigInt,
        _ => return Ok(None),
    };
    if name.array_dimensions > 0 || !name.modifiers.is_empty() {
        refuse!(Invalid, "{} takes no modifier and cannot be an array", name.name);
    }
    Ok(Some(integer))
}

fn check_clauses(definition: &ColumnDefinition, serial: bool) -> Result {
    let identity = definition.identity.is_some();
    if [serial, identity, definition.default.is_some()].into_iter().filter(|given| *given).count() > 1 {
        refuse!(Invalid, "it may have only one of a default, a serial type and an identity");
    }
    if (serial || identity) && definition.nullable == Some(true) {
        refuse!(Invalid, "a serial or identity column cannot be NULL");
    }
    Ok(())
}
