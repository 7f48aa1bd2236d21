//! Checks, and unique indexes with an expression or a predicate, for an engine that leaves them to the evaluator.
//!
//! One that the evaluator cannot compute is left out. The planner lets no new one through, but a schema of format 1 may
//! hold some.

use std::sync::Arc;
use std::time::SystemTime;

use metasrv_catalog::region::{RegionCheck, RegionIndex, RegionIndexKey, RegionIndexTarget, RegionSchema};
use metasrv_types::{
    BoundExpr, CastType, DataType, EnumRef, EvalContext, Expr, PureContext, QualifiedName, Scope, Value, ValueError,
    encode_key, row_hash,
};
use uuid::Uuid;

use crate::fault::{Fault, Result};

pub(crate) struct Check<'a> {
    pub definition: &'a RegionCheck,
    /// Where the columns that it reads stand in a row.
    pub positions: Vec<usize>,
    expr: BoundExpr,
}

impl<'a> Check<'a> {
    /// In the order of their names, in which PostgreSQL tries them.
    pub fn all(schema: &'a RegionSchema) -> Vec<Self> {
        let bind = |definition: &'a RegionCheck| {
            let (positions, scope) = inputs(schema, [&definition.expr]);
            Some(Self { definition, positions, expr: scope.bind(&definition.expr, Some(&DataType::Boolean)).ok()? })
        };
        let mut checks: Vec<_> = schema.checks.iter().filter_map(bind).collect();
        checks.sort_by_key(|check| &check.definition.name);
        checks
    }

    /// `inputs` has a value for each of `positions`.
    pub fn verify(&self, inputs: &[Value]) -> Result<()> {
        match self.expr.evaluate(inputs, &mut RegionContext) {
            Ok(Value::Boolean(false)) => Err(Fault::violated_check(self.definition)),
            Ok(_) => Ok(()),
            Err(error) => {
                Err(Fault::misfit(None, format!("{error}, in check constraint \"{}\"", self.definition.name)))
            }
        }
    }
}

/// The names of the checks that are valid in `to`, and were not in `from` under any name.
pub(crate) fn newly_valid<'a>(from: &RegionSchema, to: &'a RegionSchema) -> Vec<&'a str> {
    let of = |schema, check: &RegionCheck| fingerprint(schema, vec![check.expr.clone()]);
    let mut old: Vec<_> = from.checks.iter().filter(|check| !check.not_valid).map(|check| of(from, check)).collect();
    let is_new = |check: &&RegionCheck| {
        let own = of(to, check);
        old.iter().position(|it| *it == own).map(|found| old.swap_remove(found)).is_none()
    };
    to.checks.iter().filter(|check| !check.not_valid).filter(is_new).map(|check| check.name.as_str()).collect()
}

/// What a unique index compares, if it has an expression or a predicate.
pub(crate) struct ComputedKey {
    /// The same for indexes that compute the same, whatever they and their columns are called. It is stored.
    pub fingerprint: u64,
    /// Where the columns that it reads stand in a row.
    pub positions: Vec<usize>,
    predicate: BoundExpr,
    parts: Vec<BoundExpr>,
    nulls_not_distinct: bool,
    name: String,
}

impl ComputedKey {
    pub fn new(schema: &RegionSchema, index: &RegionIndex) -> Option<Self> {
        if !index.unique || index.plain_columns().is_some() {
            return None;
        }
        let part = |key: &RegionIndexKey| match &key.target {
            RegionIndexTarget::Column(id) => Some(Expr::column(&schema.column(*id)?.name)),
            RegionIndexTarget::Expr(expr) => Some(Expr::clone(expr)),
        };
        let parts: Vec<_> = index.keys.iter().map(part).collect::<Option<_>>()?;
        let predicate = index.predicate.clone().unwrap_or(Expr::Boolean(true));
        // An error names the first column, and on PostgreSQL that is the first plain one.
        let plain = parts.iter().filter(|part| matches!(part, Expr::Column(_)));
        let (positions, scope) = inputs(schema, plain.chain(&parts).chain([&predicate]));
        Some(Self {
            positions,
            predicate: scope.bind(&predicate, Some(&DataType::Boolean)).ok()?,
            parts: parts.iter().map(|part| scope.bind(part, None).ok()).collect::<Option<_>>()?,
            nulls_not_distinct: index.nulls_not_distinct,
            name: index.name.clone(),
            fingerprint: fingerprint(
                schema,
                [parts, vec![predicate, Expr::Boolean(index.nulls_not_distinct)]].concat(),
            ),
        })
    }

    /// Bytes that are the same exactly for rows that conflict, or `None` for a row that conflicts with no other.
    /// `inputs` has a value for each of `positions`.
    pub fn compute(&self, inputs: &[Value]) -> Result<Option<Vec<u8>>> {
        let evaluate = |expr: &BoundExpr| {
            let value = expr.evaluate(inputs, &mut PureContext);
            value.map_err(|error| Fault::misfit(None, format!("{error}, in index \"{}\"", self.name)))
        };
        if !matches!(evaluate(&self.predicate)?, Value::Boolean(true)) {
            return Ok(None);
        }
        let values = self.parts.iter().map(evaluate).collect::<Result<Vec<_>>>()?;
        Ok((self.nulls_not_distinct || !values.iter().any(Value::is_null)).then(|| encode_key(&values)))
    }
}

pub(crate) fn pick(row: &[Value], positions: &[usize]) -> Vec<Value> {
    positions.iter().map(|position| row[*position].clone()).collect()
}

/// The positions of the columns that the expressions read, in the order of their first use, and a scope of just those.
pub(crate) fn inputs<'a, 'e>(
    schema: &'a RegionSchema,
    exprs: impl IntoIterator<Item = &'e Expr>,
) -> (Vec<usize>, Scope<'a>) {
    let mut positions = Vec::new();
    for name in exprs.into_iter().flat_map(Expr::columns) {
        let position = schema.columns.iter().position(|column| column.name == name);
        positions.extend(position.filter(|position| !positions.contains(position)));
    }
    let scope = positions.iter().map(|position| schema.columns[*position].in_scope()).collect();
    (positions, scope)
}

/// Hashes expressions in their stored form, with ids in place of the names of columns and enums.
fn fingerprint(schema: &RegionSchema, exprs: Vec<Expr>) -> u64 {
    let mut all = Expr::Row(exprs);
    all.walk_mut(&mut |node| match node {
        Expr::Column(name) => {
            if let Some(column) = schema.columns.iter().find(|column| column.name == *name) {
                *name = format!("{} {}", column.id, column.collation.as_deref().unwrap_or_default());
            }
        }
        Expr::Cast { to, .. } => {
            if let CastType::Resolved(data_type) = &mut **to
                && let Some(reference) = data_type.enum_ref_mut()
            {
                let (id, name) = (reference.id, QualifiedName::new("", "", ""));
                *reference = Arc::new(EnumRef { id, name, labels: Vec::new() });
            }
        }
        _ => {}
    });
    row_hash([&Value::Text(serde_json::to_string(&all).unwrap_or_default())])
}

/// The clock and the randomness of a region. It holds no sequences.
pub(crate) struct RegionContext;

impl EvalContext for RegionContext {
    fn now(&mut self) -> Result<i64, ValueError> {
        Ok(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as i64))
    }

    fn nextval(&mut self, sequence: &QualifiedName) -> Result<i64, ValueError> {
        PureContext.nextval(sequence)
    }

    fn random_uuid(&mut self) -> Result<[u8; 16], ValueError> {
        Ok(Uuid::new_v4().into_bytes())
    }

    fn timed_uuid(&mut self) -> Result<Uuid, ValueError> {
        Ok(Uuid::now_v7())
    }
}
