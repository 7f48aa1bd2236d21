//! Finds rows by a unique key.

use metasrv_types::quote_identifier;

use super::site::Site;
use super::{manifest, rows};
use crate::engine::{Search, TextRow, serving_at};
use crate::fault::{Fault, Result};

/// Begins a transaction, which the caller ends.
pub(super) async fn find(site: &Site<'_>, version: u64, search: Search) -> Result<Vec<Option<TextRow>>> {
    let Search { columns, keys, is_whole } = search;
    serving_at(manifest::begin_read(site).await?.as_ref(), version)?;
    // A change may have been applied while this waited for the lock.
    site.run(&format!("LOCK TABLE {} IN ACCESS SHARE MODE", site.table())).await?;
    let schema = serving_at(manifest::read(site).await?.as_ref(), version)?.schema.clone();

    let (mut arrays, mut aliases, mut tests) = (Vec::new(), String::new(), Vec::new());
    for (number, column) in columns.iter().filter_map(|id| schema.column(*id)).enumerate() {
        let values: Vec<_> = keys.iter().map(|key| rows::literal(&key[number])).collect();
        arrays.push(format!("ARRAY[{}]::text[]", values.join(", ")));
        aliases += &format!("c{number}, ");
        tests.push(format!(
            "t.{} = k.c{number}::{}",
            quote_identifier(&column.name),
            site.data_type(&column.data_type)
        ));
    }
    // LIMIT keeps the planner to one index lookup for each key, whatever it believes of the table's size.
    let sql = format!(
        "SELECT found.*, k.n FROM unnest({}) WITH ORDINALITY k({aliases}n),
                LATERAL (SELECT {} FROM {} t WHERE {} LIMIT 1) found",
        arrays.join(", "),
        if is_whole { rows::names(&schema) } else { String::new() },
        site.table(),
        tests.join(" AND ")
    );
    let mut found = vec![None; keys.len()];
    for mut row in site.session.rows(&sql).await? {
        let number = row.pop().flatten().and_then(|number| number.parse::<usize>().ok()?.checked_sub(1));
        *number
            .and_then(|number| found.get_mut(number))
            .ok_or_else(|| Fault::failed("PostgreSQL found an unknown key"))? = Some(row);
    }
    Ok(found)
}
