//! The SQL with which a sink makes, alters and writes its PostgreSQL table.

use metasrv_catalog::region::RegionColumn;
use metasrv_types::{DataType, quote_identifier};

/// An enum is stored as text, since the other server does not have the type.
fn type_sql(data_type: &DataType) -> String {
    match data_type {
        DataType::Enum(_) => "text".to_owned(),
        DataType::Array(element) => format!("{}[]", type_sql(element)),
        _ => data_type.to_string(),
    }
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// A table, and the columns that are written to it.
pub(super) struct Layout<'a> {
    /// Quoted.
    pub table: &'a str,
    pub columns: &'a [RegionColumn],
    /// Empty for a table that is only appended to.
    pub key: &'a [usize],
}

impl Layout<'_> {
    pub fn create(&self) -> String {
        let columns =
            self.all().map(|index| format!("{} {}", self.name(index), type_sql(&self.columns[index].data_type)));
        let key = (!self.key.is_empty()).then(|| format!("PRIMARY KEY ({})", self.key_names()));
        format!("CREATE TABLE {} ({})", self.table, list(columns.chain(key)))
    }

    /// Has PostgreSQL check the types, the key and the rights, and writes nothing.
    pub fn rehearse(&self) -> String {
        let nulls = self.columns.iter().map(|column| match column.data_type.enum_ref() {
            Some(_) => "NULL".to_owned(),
            None => format!("NULL::{}", column.data_type),
        });
        format!(
            "EXPLAIN {}; EXPLAIN DELETE FROM {}",
            self.insert(&format!("VALUES ({})", list(nulls)), &[]),
            self.table
        )
    }

    /// Takes an array of texts for each column. `types` are the table's own, without modifiers: a cast to a length
    /// would cut a value short where an assignment refuses it.
    ///
    /// A row that meets another spelling of its key in one of the `loose` columns is left out of the count.
    pub fn upsert(&self, types: &[&str], loose: &[usize]) -> String {
        self.insert(&unnest(types.iter().copied()), loose)
    }

    /// Takes an array of texts for each column of the key.
    pub fn delete(&self, types: &[&str]) -> String {
        let keys = unnest(self.key.iter().map(|index| types[*index]));
        format!("DELETE FROM {} WHERE ({}) IN ({keys})", self.table, self.key_names())
    }

    /// Takes the table from the `old` columns to these. An added column has no default, or the planner refuses it.
    pub fn alter(&self, old: &[RegionColumn]) -> String {
        let mut actions = Vec::new();
        for dropped in old.iter().filter(|old| self.columns.iter().all(|new| new.id != old.id)) {
            actions.push(format!("DROP COLUMN IF EXISTS {}", quote_identifier(&dropped.name)));
        }
        for new in self.columns {
            let (name, data_type) = (quote_identifier(&new.name), type_sql(&new.data_type));
            let Some(old) = old.iter().find(|old| old.id == new.id) else {
                actions.push(format!("ADD COLUMN IF NOT EXISTS {name} {data_type}"));
                continue;
            };
            if old.name != new.name {
                actions.push(format!("RENAME COLUMN {} TO {name}", quote_identifier(&old.name)));
            }
            if type_sql(&old.data_type) != data_type {
                actions.push(format!("ALTER COLUMN {name} TYPE {data_type} USING {name}::{data_type}"));
            }
        }
        actions.iter().map(|action| format!("ALTER TABLE {} {action};", self.table)).collect()
    }

    fn insert(&self, rows: &str, loose: &[usize]) -> String {
        let is_same =
            |index: &usize| format!(" AND target.{0}::text COLLATE \"C\" = excluded.{0}::text", self.name(*index));
        let others = self.all().filter(|index| !self.key.contains(index) || loose.contains(index));
        let assignments = list(others.map(|index| format!("{0} = excluded.{0}", self.name(index))));
        let on_conflict = match (self.key_names().as_str(), assignments.as_str()) {
            ("", _) => String::new(),
            (key, "") => format!("ON CONFLICT ({key}) DO NOTHING"),
            (key, _) => {
                let condition: String = loose.iter().map(is_same).collect();
                format!("ON CONFLICT ({key}) DO UPDATE SET {assignments} WHERE true{condition}")
            }
        };
        let names = list(self.all().map(|index| self.name(index)));
        format!("INSERT INTO {} AS target ({names}) OVERRIDING SYSTEM VALUE {rows} {on_conflict}", self.table)
    }

    pub fn key_names(&self) -> String {
        list(self.key.iter().map(|index| self.name(*index)))
    }

    fn all(&self) -> std::ops::Range<usize> {
        0..self.columns.len()
    }

    fn name(&self, index: usize) -> String {
        quote_identifier(&self.columns[index].name).into_owned()
    }
}

fn unnest<'a>(types: impl Iterator<Item = &'a str>) -> String {
    let values: Vec<_> = types.zip(1..).map(|(data_type, number)| format!("c{number}::{data_type}")).collect();
    let arrays = list((1..=values.len()).map(|number| format!("unnest(${number}::text[])")));
    let names = list((1..=values.len()).map(|number| format!("c{number}")));
    format!("SELECT {} FROM ROWS FROM ({arrays}) AS given ({names})", list(values))
}
