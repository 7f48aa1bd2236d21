//! A change that only inserts and truncates. Its own statements are as quick as any swap, so nothing is staged.

use metasrv_catalog::region::{OnConflict, RegionChange, RegionStep};

use crate::engine::TextRow;
use crate::fault::Result;
use crate::limits::POSTGRES_ROWS_PER_STATEMENT;
use crate::postgres::objects::{Object, Table, column_list, objects};
use crate::postgres::pool::rehearsal;
use crate::postgres::rows;

pub(super) async fn rehearse(table: Table<'_>, change: &RegionChange) -> Result<()> {
    table.run("SAVEPOINT steps").await?;
    for (number, step) in change.steps.iter().enumerate() {
        table.run(&sql(table, step, "")).await.map_err(|fault| fault.at_step(number))?;
    }
    table.run("ROLLBACK TO steps; RELEASE steps").await
}

/// A write can only be in the way of rows that come before any truncate, and only through a unique key.
pub(super) fn trial(table: Table, change: &RegionChange) -> String {
    let inserts = change.steps.iter().take_while(|step| **step != RegionStep::Truncate);
    let inserts: String = inserts.map(|step| sql(table, step, "")).collect();
    if inserts.is_empty() || !objects(table.schema).any(Object::is_unique) {
        String::new()
    } else {
        rehearsal(&inserts)
    }
}

/// Returns the inserted rows.
pub(super) async fn apply(table: Table<'_>, change: &RegionChange) -> Result<Vec<TextRow>> {
    let steps = &change.steps[change.steps.iter().rposition(|step| *step == RegionStep::Truncate).unwrap_or(0)..];
    let returning = rows::returning(table.schema);
    let statements: String = steps.iter().map(|step| sql(table, step, &returning)).collect();
    // A row that passed `CHECK (expires > now())` in the rehearsal may have expired since.
    let has_inserts = steps.iter().any(|step| *step != RegionStep::Truncate);
    let expiring: Vec<_> = objects(table.schema).filter(|object| has_inserts && object.can_expire()).collect();
    let lift: String = expiring.iter().map(|check| table.drop(check.kind(), &table.name(*check)) + ";").collect();
    let restore: String = expiring.iter().map(|check| table.add_unverified(*check) + ";").collect();
    Ok(rows::returned(table.site.session.rows(&format!("{lift}{statements}{restore}")).await?))
}

/// `returning` ends each INSERT.
fn sql(table: Table, step: &RegionStep, returning: &str) -> String {
    let RegionStep::Insert { rows, on_conflict } = step else {
        return format!("{}; TRUNCATE {};", table.site.lock("ACCESS EXCLUSIVE"), table.site.table());
    };
    let on_conflict = match on_conflict {
        OnConflict::Refuse => String::new(),
        OnConflict::DoNothing(key) if key.is_empty() => " ON CONFLICT DO NOTHING".to_owned(),
        OnConflict::DoNothing(key) => format!(" ON CONFLICT ({}) DO NOTHING", column_list(key, table.naming())),
    };
    let insert = |rows| format!("{}{on_conflict}{returning};", rows::insert(table, rows));
    rows.chunks(POSTGRES_ROWS_PER_STATEMENT).map(insert).collect()
}
