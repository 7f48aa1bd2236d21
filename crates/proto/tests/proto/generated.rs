//! Round trips of generated types and expressions.

use std::sync::Arc;

use metasrv_catalog::{
    AlterAction, AlterTable, ColumnDefinition, Constraint, ConstraintDefinition, ConstraintKind, Edit, Object, Route,
    Table, Task,
};
use metasrv_proto::v1;
use metasrv_types::{
    DataType, EnumId, EnumRef, Expr, IntervalFields, IsTest, LikeKind, MAX_EXPR_DEPTH, NodeId, OpaqueType,
    QualifiedName, RegionId, SpecialForm, TableId, TypeName, ValueKeyword,
};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use crate::round_trip;

const IDENTIFIER: &str = "[a-zA-Z\"./ (\\[語]{1,6}";

fn name() -> impl Strategy<Value = QualifiedName> + Clone {
    (IDENTIFIER, IDENTIFIER, IDENTIFIER).prop_map(|(database, schema, name)| QualifiedName::new(database, schema, name))
}

fn data_type() -> impl Strategy<Value = DataType> + Clone {
    use DataType::*;
    let plain = vec![
        Boolean, SmallInt, Integer, BigInt, Real, Double, Money, Text, Bytea, Date, Uuid, Json, Jsonb, Inet, Cidr,
        MacAddr,
    ];
    let element = prop_oneof![
        select(plain),
        select(vec![OpaqueType::TsVector, OpaqueType::Box]).prop_map(Opaque),
        option::of((1..1000u16, -1000..1000i16)).prop_map(Numeric),
        (select(vec![Varchar as fn(_) -> _, Char, Bit, VarBit]), option::of(1..300u32)).prop_map(|(of, size)| of(size)),
        (select(vec![Time as fn(_) -> _, TimeTz, Timestamp, TimestampTz]), option::of(0..=6u8))
            .prop_map(|(of, digits)| of(digits)),
        (option::of(Just(IntervalFields::DayToSecond)), option::of(0..=6u8))
            .prop_map(|(fields, digits)| Interval(fields, digits)),
        (any::<u64>(), name(), vec(IDENTIFIER, 0..3)).prop_map(|(id, name, labels)| Enum(Arc::new(EnumRef {
            id: EnumId(id),
            name,
            labels
        }))),
    ];
    (element, any::<bool>()).prop_map(|(element, array)| if array { element.array() } else { element })
}

fn expr() -> impl Strategy<Value = Expr> {
    let leaf = prop_oneof![
        Just(Expr::Null),
        any::<bool>().prop_map(Expr::Boolean),
        any::<i64>().prop_map(Expr::integer),
        ".{0,4}".prop_map(Expr::String),
        "[01]{0,4}".prop_map(Expr::Bits),
        IDENTIFIER.prop_map(Expr::Column),
        name().prop_map(Expr::next_val),
        option::of(0..=6u8).prop_map(|precision| Expr::Keyword { keyword: ValueKeyword::LocalTime, precision }),
    ];
    leaf.prop_recursive(3, 30, 3, |inner| {
        (vec(inner, 3), any::<bool>(), data_type()).prop_flat_map(|(list, negated, to)| {
            let [a, b, c] = [0, 1, 2].map(|index| Box::new(list[index].clone()));
            let op = || "+".to_owned();
            select(vec![
                a.clone().cast(to.clone()),
                a.clone().cast_named(to.type_name()),
                Expr::Unary { op: op(), expr: a.clone() },
                Expr::Binary { op: op(), left: a.clone(), right: b.clone() },
                Expr::And(list.clone()),
                Expr::Or(list.clone()),
                Expr::Not(a.clone()),
                Expr::Is { expr: a.clone(), test: IsTest::Unknown, negated },
                Expr::Distinct { left: a.clone(), right: b.clone(), negated },
                Expr::In { expr: a.clone(), list: list.clone(), negated },
                Expr::Between { expr: a.clone(), low: b.clone(), high: c.clone(), negated, symmetric: !negated },
                Expr::Like {
                    kind: LikeKind::ILike,
                    expr: a.clone(),
                    pattern: b.clone(),
                    escape: negated.then(|| c.clone()),
                    negated,
                },
                Expr::Quantified { op: op(), left: a.clone(), array: b.clone(), all: negated },
                Expr::Function { schema: negated.then(String::new), name: "f".to_owned(), args: list.clone() },
                Expr::Special { form: SpecialForm::Overlay, args: list.clone() },
                Expr::Case {
                    operand: negated.then(|| a.clone()),
                    branches: vec![(*b.clone(), *c.clone())],
                    otherwise: (!negated).then(|| a.clone()),
                },
                Expr::Array(list.clone()),
                Expr::Row(list),
                Expr::Subscript { expr: a.clone(), index: b },
                Expr::Collate { expr: a, collation: "C".to_owned() },
            ])
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn types_survive(data_type in data_type()) {
        prop_assert_eq!(round_trip::<v1::DataType, _>(&data_type), data_type);
    }

    #[test]
    fn expressions_survive(expr in expr()) {
        prop_assert_eq!(round_trip::<v1::Expr, _>(&expr), expr);
    }
}

#[test]
fn the_deepest_expression_fits_in_the_messages_around_it() {
    let name = QualifiedName::new("d", "s", "t");
    let deepest = (1..MAX_EXPR_DEPTH).fold(Expr::next_val(name.clone()), |inner, _| Expr::And(vec![inner, Expr::Null]));
    let kind = ConstraintKind::Check(deepest);

    let column = ColumnDefinition::new("c", TypeName::new("text"));
    let constraints = vec![ConstraintDefinition::new(kind.clone())];
    let actions = vec![AlterAction::AddColumn { column, constraints, if_not_exists: false }];
    let task = Task::AlterTable(AlterTable { name: name.clone(), if_exists: false, actions });
    assert_eq!(round_trip::<v1::Task, _>(&task), task);

    let mut table = Table::new(TableId(1), name);
    table.routes.push(Route { region: RegionId(2), node: NodeId(3) });
    table.constraints.push(Constraint::new(1, "c", kind));
    let edit = Edit::Put(Object::Table(table.into()));
    assert_eq!(round_trip::<v1::CatalogEdit, _>(&edit), edit);
}
