//! Orders the rows of a table that refers to itself. A region refuses a row whose parent is still on its way to another
//! region, so such a row goes in a later wave than its parent.

use std::collections::HashMap;

use metasrv_catalog::Table;
use metasrv_types::{Value, encode_key};

/// The wave of each row, from 0. Each row comes with its partition.
pub(super) fn waves(table: &Table, rows: &[(usize, &[Value])]) -> Vec<usize> {
    let mut waves = vec![0; rows.len()];
    let own_keys: Vec<_> =
        table.enforced_foreign_keys().filter(|(_, key)| key.referenced_table == table.name).collect();
    if own_keys.is_empty() || table.routes.len() == 1 {
        return waves;
    }
    let keys = |names: &[String]| {
        let positions: Vec<_> =
            names.iter().filter_map(|name| table.columns.iter().position(|it| it.name == *name)).collect();
        rows.iter().map(move |(_, row)| encode_key(positions.iter().map(|position| &row[*position]))).enumerate()
    };
    // Each pair is a row, and one that must not be sent before it.
    let mut pairs = Vec::new();
    for (_, key) in own_keys {
        let parents: HashMap<_, _> = keys(&key.referenced_columns).rev().map(|(row, key)| (key, row)).collect();
        pairs.extend(keys(&key.columns).filter_map(|(row, key)| Some((*parents.get(&key)?, row))));
    }
    if let Some(key) = table.primary_key() {
        let mut last = HashMap::new();
        pairs.extend(keys(&key.columns).filter_map(|(row, key)| Some((last.insert(key, row)?, row))));
    }
    let (mut followers, mut awaited) = (vec![Vec::new(); rows.len()], vec![0; rows.len()]);
    for (first, then) in pairs.into_iter().filter(|(first, then)| first != then) {
        followers[first].push(then);
        awaited[then] += 1;
    }
    let (mut ready, mut last_wave): (Vec<_>, _) = ((0..rows.len()).filter(|row| awaited[*row] == 0).collect(), 0);
    while let Some(row) = ready.pop() {
        last_wave = last_wave.max(waves[row]);
        for &then in &followers[row] {
            waves[then] = waves[then].max(waves[row] + usize::from(rows[then].0 != rows[row].0));
            awaited[then] -= 1;
            ready.extend((awaited[then] == 0).then_some(then));
        }
    }
    // Rows that refer to each other in a circle go last, together. Their regions decide.
    waves.iter_mut().zip(awaited).filter(|(_, awaited)| *awaited > 0).for_each(|(wave, _)| *wave = last_wave + 1);
    waves
}
