use metasrv_client::v1::AppliedMigration;

use super::{Folder, Goal};

type Files<'a> = &'a [(&'a str, &'a str)];

fn read(files: Files) -> Result<Folder, String> {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        std::fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
        std::fs::write(root.path().join(path), text).unwrap();
    }
    Folder::read(root.path()).map_err(|error| error.to_string())
}

fn applied(files: Files) -> Vec<AppliedMigration> {
    let folder = read(files).unwrap();
    let steps = folder.plan(&[], Goal::Up(None)).unwrap().steps.into_iter();
    let state = || "applied".to_owned();
    steps
        .map(|it| AppliedMigration {
            repeatable: it.version.starts_with('R'),
            version: it.version,
            file: it.file,
            checksum: it.checksum,
            state: state(),
            ..Default::default()
        })
        .collect()
}

/// Each step as `version: words`, with `!` if it runs outside a transaction.
fn plan(files: Files, applied: &[AppliedMigration], goal: Goal) -> Result<Vec<String>, String> {
    let folder = read(files)?;
    let steps = folder.plan(applied, goal).map_err(|error| error.to_string())?.steps;
    let code = |text: &str| text.lines().filter(|line| !line.starts_with("--")).collect::<String>();
    Ok(steps
        .iter()
        .map(|it| format!("{}{}: {}", it.version, ["", "!"][usize::from(it.sql.no_transaction)], code(&it.sql.text)))
        .collect())
}

#[test]
fn each_tools_folder_runs_in_its_own_order_up_and_down() {
    let goose = "-- +goose NO TRANSACTION\n-- +goose up\n-- +goose StatementBegin\nb\n-- +goose StatementEnd\n-- +goose Down\nB";
    let cases: [(Files, &[&str], &[&str]); 8] = [
        (
            &[
                ("V1.10__c.sql", "c"),
                ("old/V1_9__b.sql", "b"),
                ("old/V1_9__b.sql.conf", "executeInTransaction=false"),
                ("R__v.sql", "r"),
                ("U1.10__c.sql", "C"),
                ("U1.9__b.sql", "B"),
                ("notes.sql", "x"),
            ],
            &["1.9!: b", "1.10: c", "R__v: r"],
            &["1.10: C", "1.9: B"],
        ),
        (
            &[
                ("10_1.7.0_b.up.sql", "b"),
                ("10_1.7.0_b.down.sql", "B"),
                ("9_a.UP.SQL", "a"),
                ("9_a.down.sql", "-- down\nA"),
                ("9_a.up.sql~", "x"),
            ],
            &["9: a", "10: b"],
            &["10: B", "9: A"],
        ),
        (&[("00002_b.sql", goose), ("embed.go", ""), ("00002_b_test.go", "")], &["00002!: b;"], &["00002!: B"]),
        (
            &[("20240101_a.sql", "-- migrate:up transaction:false\na\n-- migrate:down\nA"), ("schema.sql", "x")],
            &["20240101!: a"],
            &["20240101: A"],
        ),
        (
            &[("1_a.up.sql", "\u{feff}-- no-transaction\r\na\r\n"), ("1_a.down.sql", "A"), (".2_b.up.sql", "x")],
            &["1!: a"],
            &["1: A"],
        ),
        (
            &[
                ("2020-01-02-1_b/up.sql", "b"),
                ("2020-01-02-1_b/down.sql", "B"),
                ("2020-01-02-1_b/metadata.toml", "run_in_transaction = false"),
                ("2019-12-31-235959_a/up.sql", "a"),
                ("2019-12-31-235959_a/down.sql", "A"),
            ],
            &["20191231235959: a", "202001021!: b"],
            &["202001021!: B", "20191231235959: A"],
        ),
        (
            &[
                ("1_b/migration.sql", "b"),
                ("1_b/down.sql", "B"),
                ("1_a/migration.sql", "a"),
                ("1_a/down.sql", "A"),
                ("migration_lock.toml", "provider = \"postgresql\""),
            ],
            &["1_a: a", "1_b: b"],
            &["1_b: B", "1_a: A"],
        ),
        (
            &[
                ("2-2fa.sql", "-- Up\nb\n-- Down\nB"),
                ("1_scale_down.sql", "a\n---- create above / drop below ----\nA"),
                ("3_c.sql", "c"),
                ("3_c_down.sql", "C"),
                ("down/4_d.sql", "x"),
            ],
            &["1: a", "2: b", "3: c"],
            &["3: C", "2: B", "1: A"],
        ),
    ];
    for (files, up, down) in cases {
        assert_eq!(plan(files, &[], Goal::Up(None)).unwrap(), up);
        assert_eq!(plan(files, &applied(files), Goal::Up(None)).unwrap(), [""; 0]);
        assert_eq!(plan(files, &applied(files), Goal::DownTo("0")).unwrap(), down);
    }
}

#[test]
fn a_folder_that_cannot_be_run_whole_is_refused_by_name() {
    let cases: [(Files, &str); 15] = [
        (&[("1_a.sql", "-- +goose Up\na"), ("2_b.go", "")], "2_b.go is a migration that is no .sql file"),
        (&[("V1__a.sql", ""), ("V2__b.java", "")], "V2__b.java is a migration"),
        (&[("V1__a.sql", ""), ("V2_b.sql", "")], "V2_b.sql needs two underscores"),
        (&[("V1__a.sql", ""), ("V1.0__b.sql", "")], "have the same version"),
        (&[("V1__a.sql", "\nGRANT ALL ON t TO ${role}")], "V1__a.sql:2 has a placeholder"),
        (&[("V1__a.sql", ""), ("afterMigrate.sql", "")], "afterMigrate.sql is a callback"),
        (&[("V1__a.sql", ""), ("2_b.sql", "")], "as different tools"),
        (&[("01_a.sql", ""), ("1_a copy.sql", "")], "01_a.sql and 1_a copy.sql have the same version"),
        (&[("1_a.up.sql", ""), ("2_scratch.sql", "")], "unlike 2_scratch.sql"),
        (&[("1_a.sql", "a\n-- +goose Up\nb")], "1_a.sql:1: a statement stands before"),
        (&[("1_a.sql", "-- +goose Up\n-- +goose ENVSUB ON")], "from the environment"),
        (&[("1_a.sql", "a\n-- DOWN\nA")], "1_a.sql:2: a down section may start here"),
        (&[("1_a/up.sql", ""), ("2_b/mod.rs", "")], "2_b has no up.sql"),
        (&[("1_a/migration.sql", ""), ("migration_lock.toml", "provider = \"mysql\"")], "are for mysql"),
        (&[("README.md", "")], "has no migrations"),
    ];
    for (files, cause) in cases {
        let error = read(files).err().unwrap_or_else(|| panic!("{files:?} is taken"));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn what_is_applied_decides_what_runs() {
    let old = applied(&[("1_a.sql", "a\nb\n"), ("3_c.sql", "c")]);
    let up = |files| plan(files, &old, Goal::Up(None));
    assert_eq!(up(&[("001_a.sql", "\u{feff}a\r\nb"), ("3_c.sql", "c\n"), ("4_d.sql", "d")]).unwrap(), ["4: d"]);
    assert!(up(&[("1_a.sql", "a\nB\n")]).unwrap_err().starts_with("1_a.sql was edited"));
    assert!(up(&[("2_b.sql", "b")]).unwrap_err().starts_with("2_b.sql is not applied, and is older than 3_c.sql"));
    assert!(
        plan(&[("1_a.sql", ""), ("3_c.sql", "c")], &old, Goal::DownTo("1"))
            .unwrap_err()
            .contains("3_c.sql has no down")
    );

    let squashed = [("V1__a.sql", "a"), ("V2__b.sql", "b"), ("B2__all.sql", "ab"), ("V3__c.sql", "c")];
    assert_eq!(plan(&squashed, &[], Goal::Up(None)).unwrap(), ["2: ab", "3: c"]);
    assert_eq!(plan(&squashed, &applied(&squashed), Goal::Up(None)).unwrap(), [""; 0]);
    assert_eq!(plan(&squashed, &applied(&squashed[..1]), Goal::Up(Some("2"))).unwrap(), ["2: b"]);
}
