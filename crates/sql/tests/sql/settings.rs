//! What a file may `SET`.

use metasrv_catalog::Settings;
use metasrv_sql::{ProblemKind, parse};
use metasrv_types::DateOrder;

fn after(text: &str) -> Settings {
    let mut script = parse(&format!("{text}; CREATE SCHEMA s"), "default");
    assert_eq!(script.problems, [], "in {text}");
    Settings::clone(&script.statements.remove(0).settings)
}

#[test]
fn a_setting_lasts_until_it_is_reset_or_its_transaction_ends() {
    for (text, zone) in [
        ("SET TIME ZONE 'Asia/Tokyo'; COMMIT", Some("Asia/Tokyo")),
        ("SET LOCAL timezone = 'Asia/Tokyo'; COMMIT", None),
        ("SET TIME ZONE 'Asia/Tokyo'; SET LOCAL TIME ZONE LOCAL; COMMIT", Some("Asia/Tokyo")),
        ("SELECT set_config('TimeZone', 'Asia/Tokyo', true)", Some("Asia/Tokyo")),
        ("SELECT set_config('TimeZone', 'Asia/Tokyo', true); COMMIT", None),
        ("SET TIME ZONE 9; RESET TIME ZONE", None),
        ("SET TIME ZONE 9; RESET ALL; COMMIT", None),
        ("SET TIME ZONE 9; DISCARD ALL", None),
        ("SET TIME ZONE 9; SET TIME ZONE 'Etc/UTC'", None),
    ] {
        assert_eq!(after(text).time_zone.as_deref(), zone, "after {text}");
    }
    assert_eq!(after("SET DateStyle = German; SET DateStyle = ISO").date_order, DateOrder::Dmy);
    assert_eq!(after("SET ROLE app").search_path, ["app", "public"]);
}

#[test]
fn a_setting_that_cannot_be_followed_is_refused_and_never_skipped() {
    for text in [
        "SET IntervalStyle = sql_standard",
        "SET LOCAL array_nulls = off",
        "SET transform_null_equals = true",
        "SET bytea_output = escape",
        "SET extra_float_digits = 0",
        "SET lc_monetary = 'de_DE'",
        "SET timezone_abbreviations = 'India'",
        "SET XML OPTION DOCUMENT",
        "SET default_transaction_read_only = on",
        "SET timezon = 'Asia/Tokyo'",
        "SET TIME ZONE 'Mars/Base'",
        "SET DateStyle = 'lunar'",
        "SET search_path = pg_temp, public",
        "SELECT set_config('array_nulls', 'off', false)",
        "SELECT set_config('search_path', current_user, false)",
        "SELECT 1, set_config('timezone', 'Asia/Tokyo', false)",
        "SET client_encoding = LATIN1; COMMENT ON TABLE t IS 'é'",
    ] {
        let kinds: Vec<_> = parse(text, "default").problems.iter().map(|problem| problem.kind).collect();
        assert_eq!(kinds, [ProblemKind::Syntax], "{text}");
    }
    let harmless =
        "SET array_nulls = true; SET enable_seqscan = off; SET maintenance_work_mem = '1GB'; SET app.tenant = 7;
                    RESET IntervalStyle; SET NAMES 'LATIN1'";
    assert_eq!(after(harmless), Settings::default());
}

#[test]
fn a_database_with_a_locale_of_its_own_is_refused() {
    let problems = |options| parse(&format!("CREATE DATABASE d {options}"), "default").problems.len();
    assert_eq!(["ENCODING 'UTF8' LOCALE 'C'", "LC_COLLATE 'sv_SE'", "ENCODING LATIN1"].map(problems), [0, 1, 1]);
}
