//! What only a typed request can ask for, since the SQL parser would not let it through; and the limits.

use std::sync::Arc;

use metasrv_catalog::*;
use metasrv_plan::*;
use metasrv_types::*;

use crate::session::{Session, task};

fn name(name: &str) -> QualifiedName {
    QualifiedName::new(DEFAULT_DATABASE, DEFAULT_SCHEMA, name)
}

fn integer(name: &str) -> ColumnDefinition {
    ColumnDefinition::new(name, TypeName::new("integer"))
}

fn create(table: &str, columns: Vec<ColumnDefinition>) -> Task {
    Task::CreateTable(CreateTable::new(name(table), columns))
}

fn alter(actions: Vec<AlterAction>) -> Task {
    Task::AlterTable(AlterTable { name: name("t"), if_exists: false, actions })
}

fn constrain(kind: ConstraintKind) -> Task {
    alter(vec![AlterAction::AddConstraint(ConstraintDefinition::new(kind))])
}

fn repeat(count: usize, separator: &str, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(separator)
}

#[track_caller]
fn assert_refused(session: &mut Session, task: &Task, kind: PlanErrorKind, words: &str) {
    let refusal = session.run(task).expect_err(words);
    assert!(refusal.kind() == kind && refusal.message().contains(words), "{:?}: {refusal}", refusal.kind());
}

#[test]
fn malformed_tasks_are_refused() {
    let mut session = Session::after("CREATE TABLE t (a int PRIMARY KEY)");
    let deep = (0..MAX_EXPR_DEPTH).fold(Expr::Boolean(true), |inner, _| Expr::Not(Box::new(inner)));
    let insert = |rows| {
        let (overriding, on_conflict) = Default::default();
        Task::Insert(Insert { table: name("t"), columns: Vec::new(), rows, overriding, on_conflict })
    };
    let rename = || AlterAction::RenameColumn { from: "a".into(), to: "b".into() };
    for (task, words) in [
        (create("", Vec::new()), "name is empty"),
        (create(&"é".repeat(32), Vec::new()), "longer than 63 bytes"),
        (create("a\0b", Vec::new()), "NUL"),
        (create("u", vec![integer("")]), "column name is empty"),
        (
            Task::CreateDatabase(CreateDatabase { name: String::new(), if_not_exists: true, fleet: false }),
            "name is empty",
        ),
        (Task::DropTable(DropObjects { names: Vec::new(), if_exists: true, cascade: false }), "names no object"),
        (Task::CreateEnum(CreateEnum { name: name("e"), labels: vec!["\0".into()] }), "NUL"),
        (Task::Comment(Comment { target: CommentTarget::Table(name("t")), text: Some("\0".into()) }), "NUL"),
        (Task::CreateIndex(CreateIndex { table: name("t"), if_not_exists: false, index: Index::default() }), "from 1"),
        (alter(Vec::new()), "no action"),
        (alter(vec![rename(), rename()]), "statement of their own"),
        (alter(vec![AlterAction::Rename("x".repeat(64))]), "longer than 63 bytes"),
        (constrain(ConstraintKind::Unique(Key::default())), "from 1"),
        (constrain(ConstraintKind::ForeignKey(Box::new(ForeignKey::new(Vec::new(), name("t"), Vec::new())))), "from 1"),
        (constrain(ConstraintKind::Check(deep)), "a check of table default.public.t"),
        (insert(Vec::new()), "no row"),
        (insert(vec![vec![None], Vec::new()]), "one length"),
    ] {
        assert_refused(&mut session, &task, PlanErrorKind::Invalid, words);
    }
}

#[test]
fn a_made_up_enum_in_a_cast_is_looked_up_again() {
    let mut session = Session::after("CREATE TABLE t (a int); CREATE TYPE e AS ENUM ('real')");
    let made_up = DataType::Enum(Arc::new(EnumRef { id: EnumId(999), name: name("e"), labels: vec!["fake".into()] }));
    let label = || Expr::string("fake").cast(made_up.clone());
    let check = constrain(ConstraintKind::Check(Expr::binary(label(), "=", label())));
    assert_refused(&mut session, &check, PlanErrorKind::Invalid, "fake");
}

#[test]
fn a_table_needs_a_datanode() {
    let mut session = Session::after("");
    session.environment = ScratchEnvironment::after(&session.catalog, Vec::new());
    assert_refused(&mut session, &create("t", Vec::new()), PlanErrorKind::NoDatanode, "no datanode");
}

#[test]
fn dropped_columns_count_toward_the_limit() {
    let mut session = Session::after("");
    let columns = |count| (0..count).map(|number| integer(&format!("c{number}"))).collect();
    assert_refused(&mut session, &create("t", columns(MAX_TABLE_COLUMNS + 1)), PlanErrorKind::TooLarge, "1600");
    session.run(&create("t", columns(MAX_TABLE_COLUMNS))).unwrap();
    assert_refused(&mut session, &task("ALTER TABLE t DROP c0, ADD c0 int"), PlanErrorKind::TooLarge, "dropped");
}

#[test]
fn oversized_statements_are_refused() {
    let mut session = Session::after("CREATE TABLE t (a int)");
    for (sql, words) in [
        (format!("CREATE TABLE u (a int) PARTITION BY HASH (a) PARTITIONS {}", MAX_TABLE_REGIONS + 1), "partitions"),
        (format!("ALTER TABLE t {}", repeat(MAX_TABLE_CONSTRAINTS + 1, ", ", |_| "ADD UNIQUE (a)".into())), "indexes"),
        (format!("DROP TABLE IF EXISTS {}", repeat(MAX_STATEMENT_NAMES + 1, ", ", |n| format!("t{n}"))), "Split"),
        (
            format!("ALTER TABLE t {}", repeat(MAX_ALTER_ACTIONS + 1, ", ", |_| "ALTER a SET NOT NULL".into())),
            "actions",
        ),
        (format!("CREATE TYPE e AS ENUM ({})", repeat(MAX_ENUM_LABELS + 1, ", ", |n| format!("'{n}'"))), "labels"),
        (format!("INSERT INTO t VALUES {}", repeat(MAX_INSERT_ROWS + 1, ",", |_| "(1)".into())), "rows put"),
        (format!("COMMENT ON TABLE t IS '{}'", "x".repeat(MAX_COMMENT_BYTES + 1)), "Shorten"),
    ] {
        assert_refused(&mut session, &task(&sql), PlanErrorKind::TooLarge, words);
    }
}

#[test]
fn a_schema_drops_in_one_change() {
    let spokes = repeat(1_001, ";", |n| format!("CREATE TABLE s.t{n} (a int REFERENCES s.hub)"));
    let mut session = Session::after(&format!("CREATE SCHEMA s; CREATE TABLE s.hub (a serial PRIMARY KEY); {spokes}"));
    assert_eq!(session.catalog.region_counts().values().sum::<usize>(), 1_002);
    session.run(&task("DROP SCHEMA s CASCADE")).unwrap();
    assert!(session.catalog == Session::after("").catalog);
}

/// Adds copies of table `t` to the catalog, faster than statements would.
fn copy_t(session: &mut Session, count: usize) {
    let model = session.catalog.table(&name("t")).unwrap().clone();
    for _ in 0..count {
        let id = TableId(session.environment.next_id());
        let routes = vec![Route { region: RegionId(session.environment.next_id()), ..model.routes[0] }];
        let copy = Table { id, name: name(&format!("t{id}")), routes, ..Table::clone(&model) };
        session.catalog.apply(&Edit::Put(Object::Table(Arc::new(copy))));
    }
}

#[test]
fn one_statement_changes_thousands_of_tables_but_not_without_limit() {
    let mut session = Session::after("CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (a e)");
    copy_t(&mut session, 20_000);
    let add = task("ALTER TYPE e ADD VALUE 'b'");
    assert_eq!(plan(&session.catalog, &add, &mut session.environment).unwrap().edits.len(), 20_002);
    copy_t(&mut session, MAX_CHANGE_EDITS - 20_001);
    assert_refused(&mut session, &add, PlanErrorKind::TooLarge, "Divide it with COMMIT");
}

#[test]
fn a_physical_table_takes_only_so_many_logical_tables() {
    let create = |table: &str| format!("CREATE TABLE {table} (a int) WITH (on_physical_table = m)");
    let mut session = Session::after(&format!("CREATE TABLE m (a int); {}", create("t")));
    copy_t(&mut session, MAX_LOGICAL_TABLES - 2);
    session.run(&task(&create("last"))).unwrap();
    assert_refused(&mut session, &task(&create("more")), PlanErrorKind::TooLarge, "5000 logical tables");
    let region = session.catalog.table(&name("m")).unwrap().routes[0].region;
    assert_eq!(session.catalog.region_group(region).len(), MAX_LOGICAL_TABLES + 1);
}

#[test]
fn a_database_of_many_schemas_drops_up_to_the_limit() {
    let mut session = Session::after("CREATE DATABASE d");
    // With the database and its public schema, these are one too many.
    for n in 1..MAX_CHANGE_EDITS {
        let (id, name) = (ObjectId(session.environment.next_id()), SchemaName::new("d", format!("s{n}")));
        session.catalog.apply(&Edit::Put(Object::Schema(Arc::new(Schema { id, name, comment: None }))));
    }
    let drop = task("DROP DATABASE d CASCADE");
    assert_refused(&mut session, &drop, PlanErrorKind::TooLarge, "first remove some");
    session.run(&task("DROP SCHEMA d.s1")).unwrap();
    session.run(&drop).unwrap();
    assert!(session.catalog == Session::after("").catalog);
}

#[test]
fn a_sequence_stops_or_cycles_at_its_bound() {
    let session = Session::after("CREATE SEQUENCE up; CREATE SEQUENCE down INCREMENT -2 MINVALUE -4 CYCLE");
    let after = |sequence, value| session.catalog.sequence(&name(sequence)).unwrap().after(value);
    assert_eq!([after("up", 1), after("up", i64::MAX)], [Some(2), None]);
    assert_eq!([after("down", -1), after("down", -3)], [Some(-3), Some(-1)]);
}

#[test]
fn like_puts_its_columns_at_its_position() {
    let mut session = Session::after("CREATE TABLE t (a int PRIMARY KEY, b int)");
    let like = |position| {
        let (defaults, constraints, identity, comments) = Default::default();
        let clause = LikeTable { table: name("t"), position, indexes: true, defaults, constraints, identity, comments };
        Task::CreateTable(CreateTable {
            like: vec![clause],
            ..CreateTable::new(name("u"), vec![integer("x"), integer("y")])
        })
    };
    assert_refused(&mut session, &like(3), PlanErrorKind::Invalid, "position");
    session.run(&like(1)).unwrap();
    let table = session.catalog.table(&name("u")).unwrap();
    assert_eq!(table.columns.iter().map(|column| &column.name).collect::<Vec<_>>(), ["x", "a", "b", "y"]);
    assert_eq!(table.index_names().collect::<Vec<_>>(), ["u_pkey"]);
}

#[test]
fn a_poisoned_name_can_be_dropped_after_its_database_is_gone() {
    let table = QualifiedName::new("gone", DEFAULT_SCHEMA, "t");
    let drop = Task::DropTable(DropObjects::new(table.clone()));
    let mut fold = Fold::new(Catalog::default(), 1).with_poisoned([(table.clone(), "poisoned".to_owned())].into());
    fold.add(&drop, 0, &mut ScratchEnvironment::default()).unwrap();
    assert_eq!(fold.lifted(), [table]);
    let refusal = fold.add(&drop, 0, &mut ScratchEnvironment::default()).unwrap_err();
    assert!(refusal.message().contains("database gone does not exist"), "{refusal}");
}
