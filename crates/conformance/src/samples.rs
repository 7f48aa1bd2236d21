//! The schemas, changes and rows that the rules use. They need no types but `bigint`, `integer`, `varchar` and `text`.

use metasrv_proto::limits::FIRST_TRIAL_REGION;
use metasrv_proto::v1;

/// One text for each column.
pub(crate) type Row<'a> = &'a [&'a str];

pub(crate) const NULL: &str = r"\N";
pub(crate) const ADA: Row = &["1", "ada", "10"];
pub(crate) const BOB: Row = &["2", "bob", "20"];
/// A row that [`scores`] takes, and [`require_score`] does not.
pub(crate) const UNSCORED: Row = &["3", "cy", NULL];

/// Version 1: `(id bigint PRIMARY KEY, name varchar(8) UNIQUE, score integer)`.
pub(crate) fn scores() -> v1::RegionSchema {
    let key = |name: &str, column| v1::RegionKey { name: name.into(), column_ids: vec![column], ..Default::default() };
    v1::RegionSchema {
        table_id: FIRST_TRIAL_REGION,
        version: 1,
        columns: vec![
            v1::RegionColumn { not_null: true, ..column(1, "id", "bigint", &[]) },
            column(2, "name", "character varying", &[8]),
            column(3, "score", "integer", &[]),
        ],
        primary_key: Some(key("scores_pkey", 1)),
        unique_keys: vec![key("scores_name_key", 2)],
        ..Default::default()
    }
}

/// [`scores`] without its keys, so that a row that is stored twice shows.
pub(crate) fn keyless() -> v1::RegionSchema {
    v1::RegionSchema { primary_key: None, unique_keys: Vec::new(), ..scores() }
}

pub(crate) fn column(id: u32, name: &str, type_name: &str, modifiers: &[i64]) -> v1::RegionColumn {
    let data_type = v1::DataType { name: type_name.into(), modifiers: modifiers.to_vec(), ..Default::default() };
    v1::RegionColumn { id, name: name.into(), r#type: Some(data_type), ..Default::default() }
}

/// A change from version 1 to `target`.
pub(crate) fn change_to(target: v1::RegionSchema) -> v1::RegionChange {
    v1::RegionChange { from_version: 1, target: Some(target), ..Default::default() }
}

/// `ALTER score SET NOT NULL`, to version 2.
pub(crate) fn require_score() -> v1::RegionChange {
    let mut target = v1::RegionSchema { version: 2, ..scores() };
    target.columns[2].not_null = true;
    change_to(target)
}

pub(crate) fn messages(rows: &[Row]) -> Vec<v1::RegionRow> {
    let cell = |text: &&str| v1::RegionCell { text: (*text != NULL).then(|| (*text).to_owned()) };
    rows.iter().map(|row| v1::RegionRow { cells: row.iter().map(cell).collect() }).collect()
}

/// Such as `(1, ada, \N)`.
pub(crate) fn show(row: &v1::RegionRow) -> String {
    let texts: Vec<_> = row.cells.iter().map(|cell| cell.text.as_deref().unwrap_or(NULL)).collect();
    format!("({})", texts.join(", "))
}
