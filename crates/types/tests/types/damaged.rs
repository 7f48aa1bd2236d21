//! Seeded damage to rows and stored values. Each is accepted or refused, with no panic.

use metasrv_testing::survives;
use metasrv_types::*;

use crate::generate::{Context, samples};

#[test]
fn a_damaged_row_fits_or_is_refused_and_what_fits_reads_back_alike() {
    let mut samples = samples();
    samples.retain(|sample| !sample.values.is_empty());
    survives(6000, |mutator| {
        let (mut columns, mut values) = (Vec::new(), Vec::new());
        for name in ["a", "b", "c"] {
            let sample = mutator.pick(&samples);
            let data_type = &sample.data_type;
            columns.push(RowColumn { name, data_type, nullable: true, default: None, generated_always: false });
            values.push(mutator.pick(&sample.values).clone());
        }
        let read = move |json: &str| {
            let Ok(row) = fit_json_row(&columns, json, &mut Context::default()) else { return false };
            let texts: Vec<_> = row.iter().map(Value::to_text).collect();
            let on_datanode = fit_text_row(&columns, &texts).unwrap();
            assert_eq!((encode_key(&on_datanode), &on_datanode), (encode_key(&row), &row));
            true
        };
        (mutator.json(&row_to_json(["a", "b", "c"], &values)), read)
    });
}

#[test]
fn a_damaged_stored_value_is_read_or_refused() {
    let values: Vec<_> = samples().into_iter().flat_map(|sample| sample.values).collect();
    survives(6000, |mutator| {
        let intact = serde_json::to_string(mutator.pick(&values)).unwrap();
        let read = |json: &str| {
            let Ok(value) = serde_json::from_str::<Value>(json) else { return false };
            !value.to_json().is_empty() && !encode_key([&value]).is_empty()
        };
        (mutator.json(&intact), read)
    });
}
