//! Fitting rows to columns.

use metasrv_types::*;

use crate::generate::{Context, data_type};

fn with_columns(test: impl FnOnce(&[RowColumn<'_>])) {
    let types = ["bigint", "character varying(3)", "numeric", "jsonb", "real"].map(data_type);
    let next = Expr::next_val("s".parse().unwrap());
    let column =
        |(name, data_type)| RowColumn { name, data_type, nullable: true, default: None, generated_always: false };
    let mut columns: Vec<_> = ["id", "name", "total", "doc", "ratio"].into_iter().zip(&types).map(column).collect();
    columns[0].default = Some(&next);
    columns[1].nullable = false;
    test(&columns);
}

fn show(columns: &[RowColumn<'_>], row: Result<Vec<Value>, RowError>) -> String {
    row.map_or_else(|error| error.to_string(), |row| row_to_json(columns.iter().map(|column| column.name), &row))
}

#[test]
fn json_rows_keep_every_digit_and_take_defaults() {
    with_columns(|columns| {
        let fit = |json| show(columns, fit_json_row(columns, json, &mut Context::default()));
        assert_eq!(fit("\u{feff}{\"name\":\"a\"}\r\n"), r#"{"id":1,"name":"a","total":null,"doc":null,"ratio":null}"#);
        let expected =
            r#"{"id":9007199254740993,"name":"é","total":"12345678901234567890.10","doc":"[1.10]","ratio":"NaN"}"#;
        assert_eq!(
            fit(
                r#"{"ratio":"nan", "id":9007199254740993, "name":"\u00e9", "total":12345678901234567890.10, "doc":[1.10]}"#
            ),
            expected
        );
        assert_eq!(fit(expected), expected);
    });
}

#[test]
fn a_bad_json_row_names_its_column_and_reason() {
    with_columns(|columns| {
        for (json, expected) in [
            ("{}", r#"column "name": null value violates NOT NULL"#),
            (r#"{"name":"abcd"}"#, r#"column "name": value too long for type character varying(3)"#),
            (r#"{"name":1}"#, r#"column "name": type character varying(3) takes a JSON string: "1""#),
            (r#"{"name":"a","id":1.5}"#, r#"column "id": invalid input syntax for type bigint: "1.5""#),
            (r#"{"Name":"a"}"#, r#"column "Name": the table has no such column; did you mean "name"?"#),
            (r#"{"name":"a","name":"b"}"#, r#"column "name": it is given more than once"#),
            (r#"{"name":"a"} x"#, "the row is not a JSON object: trailing characters at character 14"),
        ] {
            assert_eq!(show(columns, fit_json_row(columns, json, &mut Context::default())), expected);
        }
        let mut context = Context::default();
        fit_json_row(columns, r#"{"name":"abcd"}"#, &mut context).unwrap_err();
        assert_eq!(context.drawn, 0);
    });
}

#[test]
fn inserted_rows_match_names_or_positions() {
    with_columns(|columns| {
        let fit = |columns: &[RowColumn<'_>], names: &[&str], exprs: &[Option<Expr>]| {
            let names: Vec<String> = names.iter().map(|name| name.to_string()).collect();
            show(&columns[..2], fit_expr_row(columns, &names, exprs, &mut Context::default()))
        };
        let number = |text: &str| Some(Expr::Number(text.into()));
        assert_eq!(fit(columns, &[], &[None, number("7")]), r#"{"id":1,"name":"7"}"#);
        assert_eq!(fit(columns, &["name", "id"], &[number("7"), number("2.5")]), r#"{"id":3,"name":"7"}"#);
        assert_eq!(fit(columns, &["name", "id"], &[None]), "the row has fewer values than columns: 1 for 2");
        assert_eq!(fit(columns, &[], &vec![None; 6]), "the row has more values than columns: 6 for 5");

        let always = [RowColumn { generated_always: true, ..columns[0] }, columns[1]];
        assert_eq!(fit(&always, &[], &[None, number("7")]), r#"{"id":1,"name":"7"}"#);
        assert_eq!(
            fit(&always, &[], &[number("1"), number("7")]),
            r#"column "id": it is GENERATED ALWAYS; leave it out"#
        );
    });
}

#[test]
fn a_default_that_cannot_be_evaluated_is_refused_by_name() {
    let default = Expr::function("sha256", vec![Expr::string("x")]);
    let column = RowColumn {
        name: "a",
        data_type: &DataType::Text,
        nullable: true,
        default: Some(&default),
        generated_always: false,
    };
    let error = fit_json_row(&[column], "{}", &mut PureContext).unwrap_err();
    assert!(error.unsupported);
    assert_eq!(error.reason, "metasrv cannot evaluate the function sha256() (in its default; give the column a value)");
    assert_eq!(fit_text_row(&[column], &[None]), Ok(vec![Value::Null]));
    assert!(fit_text_row(&[column], &[]).is_err());
}
