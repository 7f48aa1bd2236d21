//! What is left out of a message gets its default, or an error that names the field.

use metasrv_catalog::{Table, Task};
use metasrv_proto::v1;
use metasrv_types::{DataType, QualifiedName, SchemaName};

fn name(name: &str) -> Option<v1::Name> {
    Some(v1::Name { name: name.to_owned(), ..Default::default() })
}

fn column(data_type: &str) -> v1::ColumnDefinition {
    v1::ColumnDefinition { name: "c".to_owned(), r#type: data_type.to_owned(), ..Default::default() }
}

fn refusal(table: v1::CreateTable) -> String {
    Task::try_from(v1::Task { task: Some(v1::task::Task::CreateTable(table)) }).unwrap_err().to_string()
}

#[test]
fn database_and_schema_have_defaults() {
    assert_eq!(name("t").unwrap().try_into(), Ok(QualifiedName::new("default", "public", "t")));
    assert!(SchemaName::try_from(v1::SchemaName::default()).is_err());
}

#[test]
fn errors_give_the_path_to_the_field() {
    let table = || v1::CreateTable { name: name("t"), ..Default::default() };
    assert_eq!(refusal(v1::CreateTable::default()), "create_table.name: a name is required");
    assert_eq!(
        refusal(v1::CreateTable { columns: vec![column("int"), column("varchar(")], ..table() }),
        "create_table.columns[1].type: \"varchar(\" is not a type; write one such as integer, varchar(20) or text[]"
    );
    assert_eq!(
        refusal(v1::CreateTable { constraints: vec![Default::default()], ..table() }),
        "create_table.constraints[0]: set one of primary_key, unique, check, foreign_key"
    );
    let identity = Some(v1::IdentityDefinition { kind: 99, ..Default::default() });
    assert_eq!(
        refusal(v1::CreateTable { columns: vec![v1::ColumnDefinition { identity, ..column("int") }], ..table() }),
        "create_table.columns[0].identity.kind: must be one of IDENTITY_ALWAYS, IDENTITY_BY_DEFAULT"
    );
}

#[test]
fn a_type_must_exist_and_take_its_modifiers() {
    for (name, modifiers) in [("", vec![]), ("int; drop table t", vec![]), ("varchar", vec![-1]), ("uuid", vec![1])] {
        assert!(DataType::try_from(v1::DataType { name: name.to_owned(), modifiers, ..Default::default() }).is_err());
    }
}

#[test]
fn a_table_has_a_route_for_each_partition() {
    let error = Table::try_from(v1::Table { name: name("t"), ..Default::default() }).unwrap_err();
    assert_eq!(error.to_string(), "table default.public.t has 0 routes for 1 partitions");
}
