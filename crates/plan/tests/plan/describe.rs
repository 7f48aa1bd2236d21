//! What a statement did, in a few lines that a reader of a scenario can check.

use std::fmt::Display;

use metasrv_catalog::job::{Connection, FragmentKind, Job, SinkFragment, SinkSchema};
use metasrv_catalog::region::{RegionChange, RegionStep};
use metasrv_catalog::{
    Catalog, Change, Column, Constraint, ConstraintKind, Index, IndexTarget, Object, RegionWork, Sequence, Table,
    WorkAction,
};
use metasrv_plan::Effect;

/// The facts that went (`-`) and came (`+`), the work on regions, and the warnings.
pub fn effect(before: &Catalog, after: &Catalog, (change, effect): &(Change, Effect)) -> Vec<String> {
    let mut lines = Vec::new();
    for edit in &change.all_edits(before) {
        lines.extend(difference(before.object(edit.object().id()), after.object(edit.object().id())));
    }
    lines.extend(change.regions.iter().filter_map(work));
    for (sequence, position) in change.sequence_restarts.iter().map(|(id, at)| (after.sequence_by_id(*id).unwrap(), at))
    {
        lines.push(format!("restart {} at {}", sequence.name, position.next_or_beyond(sequence)));
    }
    lines.extend(effect.data_loss.iter().map(|loss| format!("loses {loss}")));
    lines.extend(effect.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines
}

fn difference(old: Option<&Object>, new: Option<&Object>) -> Vec<String> {
    let Some(new) = new else { return old.iter().map(|old| format!("- {old}")).collect() };
    let (old_facts, new_facts) = (old.map(facts).unwrap_or_default(), facts(new));
    let heading = match old {
        None => format!("+ {new}"),
        Some(old) if old.to_string() != new.to_string() => format!("{old} becomes {new}"),
        Some(_) => new.to_string(),
    };
    let went = old_facts.iter().filter(|fact| !new_facts.contains(fact)).map(|fact| format!("  - {fact}"));
    let came = new_facts.iter().filter(|fact| !old_facts.contains(fact)).map(|fact| format!("  + {fact}"));
    [heading].into_iter().chain(went).chain(came).collect()
}

fn facts(object: &Object) -> Vec<String> {
    let (facts, comment) = match object {
        Object::Database(database) => (Vec::new(), &database.comment),
        Object::Schema(schema) => (Vec::new(), &schema.comment),
        Object::Table(table) => (table_facts(table), &table.comment),
        Object::Sequence(found) => (vec![sequence(found)], &found.comment),
        Object::Enum(definition) => (vec![format!("{:?}", definition.labels)], &definition.comment),
        Object::Source(source) => (vec![connection(&source.connection)], &None),
        Object::Job(found) => (job_facts(found), &None),
    };
    facts.into_iter().chain(clause("comment", comment.as_ref())).collect()
}

fn connection(connection: &Connection) -> String {
    words([Some(connection.url.clone()), clause("secret", connection.password_secret.as_ref())])
}

fn job_facts(job: &Job) -> Vec<String> {
    let stage = |kind: &FragmentKind| match kind {
        FragmentKind::Source(reader) => words([
            Some(format!("read {} at {}", reader.table, connection(&reader.connection))),
            flag("as edges", reader.relation),
            clause("snapshots", Some(reader.snapshot_requests)),
        ]),
        FragmentKind::Materialize(own) => format!("materialize {}", own.table.name),
        FragmentKind::Merge(merge) => format!("merge {}", merge.table.name),
        FragmentKind::Project(query) => words([
            clause("select", Some(query.outputs.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))),
            clause("where", query.filter.as_ref()),
        ]),
        FragmentKind::Sink(SinkFragment::Jsonl { path, schema }) => outside_sink(path, schema),
        FragmentKind::Sink(SinkFragment::Postgres { table, schema, .. }) => outside_sink(table, schema),
        FragmentKind::Sink(SinkFragment::Table { table, .. }) => format!("write table {}", table.name),
    };
    job.fragments.iter().map(|fragment| stage(&fragment.kind)).collect()
}

fn outside_sink(target: impl Display, schema: &SinkSchema) -> String {
    let written = format!("write {} columns to {target}", schema.columns.len());
    words([Some(written), clause("refreshed through", schema.refresh_through)])
}

fn table_facts(table: &Table) -> Vec<String> {
    let options = [
        clause("time index", table.time_index.as_ref()),
        flag(&table.partition.to_string(), !table.partition.is_single()),
        flag("skip_wal", table.wal.skip_wal),
        clause("on", table.physical.as_ref().map(|physical| &physical.name)),
    ];
    let columns = table.columns.iter().map(column);
    let keys = table.constraints.iter().map(constraint).chain(table.indexes.iter().map(index));
    columns.chain(keys).chain(options.into_iter().flatten()).collect()
}

fn column(column: &Column) -> String {
    words([
        clause(&column.name, Some(&column.data_type)),
        clause("collate", column.collation.as_ref()),
        flag("not null", column.not_null),
        clause("default", column.default.as_ref()),
        column.identity.map(|identity| format!("identity {identity:?}")),
        clause("comment", column.comment.as_ref()),
    ])
}

fn constraint(constraint: &Constraint) -> String {
    let body = match &constraint.kind {
        ConstraintKind::PrimaryKey(key) => format!("primary key ({})", key.columns.join(", ")),
        ConstraintKind::Unique(key) => format!("unique ({})", key.columns.join(", ")),
        ConstraintKind::Check(expr) => format!("check {expr}"),
        ConstraintKind::ForeignKey(key) => {
            let (own, other) = (key.columns.join(", "), key.referenced_columns.join(", "));
            format!("({own}) references {} ({other})", key.referenced_table)
        }
    };
    words([
        Some(format!("constraint {} {body}", constraint.name)),
        flag("not valid", constraint.not_valid),
        flag("not enforced", constraint.not_enforced),
        clause("comment", constraint.comment.as_ref()),
        clause("index comment", constraint.key().and_then(|key| key.index_comment.as_ref())),
    ])
}

fn index(index: &Index) -> String {
    let keys = index.keys.iter().map(|key| {
        let target = match &key.target {
            IndexTarget::Column(name) => name.clone(),
            IndexTarget::Expression(expr) => expr.to_string(),
        };
        let nulls = key.nulls_first.map(|first| if first { "first" } else { "last" });
        let collation = clause("collate", key.collation.as_ref());
        words([
            Some(target),
            collation,
            key.operator_class.clone(),
            flag("desc", key.descending),
            clause("nulls", nulls),
        ])
    });
    words([
        flag("unique", index.unique),
        Some(format!("index {} {} ({})", index.name, index.method.name(), keys.collect::<Vec<_>>().join(", "))),
        flag(&format!("include ({})", index.include.join(", ")), !index.include.is_empty()),
        clause("where", index.predicate.as_ref()),
        clause("comment", index.comment.as_ref()),
    ])
}

fn sequence(sequence: &Sequence) -> String {
    let Sequence { data_type, start, increment, min, max, .. } = sequence;
    let steps = format!("{data_type} from {start} by {increment} in {min}..={max}");
    words([Some(steps), flag("cycle", sequence.cycle), flag("owned", sequence.owner.is_some())])
}

/// A create or a drop follows from the edits, and goes unsaid.
fn work(work: &RegionWork) -> Option<String> {
    let WorkAction::Alter(change) = &work.action else { return None };
    let RegionChange { target, steps, .. } = &**change;
    let (sources, filter) = match &steps[..] {
        [RegionStep::Alter { sources, .. }] => (&sources[..], None),
        [RegionStep::Update { assignments, filter }] => (&assignments[..], clause("where", filter.as_ref())),
        _ => (&[][..], None),
    };
    let name = |id| &target.column(id).unwrap().name;
    let sources = sources.iter().map(|source| format!("{} = {}", name(source.column), source.expr));
    let serials = change.serial_fills().map(|fill| format!("number {} by {}", name(fill.column), fill.increment));
    let rows = change.inserted_rows().map(|row| {
        let values: Vec<_> = row.iter().map(|value| value.to_text().unwrap_or("NULL".to_owned())).collect();
        format!("insert ({})", values.join(", "))
    });
    let version = flag(&format!("version {}", target.version), target.version != change.from_version);
    let steps: Vec<_> = version
        .into_iter()
        .chain(sources)
        .chain(filter)
        .chain(serials)
        .chain(flag("truncate", change.truncates()))
        .collect();
    let steps = [steps, rows.collect()].concat().join("; ");
    Some(format!("{} region(s) of {}: {steps}", work.routes.len(), work.table))
}

fn clause(name: &str, value: Option<impl Display>) -> Option<String> {
    value.map(|value| format!("{name} {value}"))
}

fn flag(name: &str, is_set: bool) -> Option<String> {
    is_set.then(|| name.to_owned())
}

fn words(words: impl IntoIterator<Item = Option<String>>) -> String {
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}
