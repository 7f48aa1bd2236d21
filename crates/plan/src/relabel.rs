//! A quoted literal takes its type from where it stands. Those that stand for an enum's label follow its rename.

use metasrv_catalog::Table;
use metasrv_types::{CastType, Columns, DataType, EnumId, Expr, Value};

const SAME_TYPE_FUNCTIONS: [&str; 4] = ["coalesce", "nullif", "greatest", "least"];

/// Renames a label wherever a literal stands for it.
pub(super) struct Relabel<'a> {
    pub id: EnumId,
    pub from: &'a str,
    pub to: &'a str,
}

impl Relabel<'_> {
    /// `before` is the table with its old labels, which the types of its expressions are worked out from.
    pub fn table(&self, before: &Table, table: &mut Table) {
        for column in &mut table.columns {
            if let Some(default) = &mut column.default {
                self.expr(default, Some(&column.data_type), &[]);
            }
        }
        let columns = before.column_types();
        table.row_exprs_mut().for_each(|expr| self.expr(expr, None, &columns));
    }

    fn expr(&self, expr: &mut Expr, target: Option<&DataType>, columns: Columns<'_>) {
        // Every type is found first: a cast of a label that is already renamed would no longer check.
        let mut types = Vec::new();
        expr.walk_mut(&mut |node| types.push(operand_groups(node).iter().map(|g| type_of(g, columns)).collect()));
        let mut types = types.into_iter();
        expr.walk_mut(&mut |node| {
            let found: Vec<Option<DataType>> = types.next().unwrap_or_default();
            self.operands(node, &found);
        });
        target.into_iter().for_each(|target| self.value(expr, target));
    }

    fn operands(&self, node: &mut Expr, types: &[Option<DataType>]) {
        match (node, types) {
            (Expr::Cast { expr, to }, _) => {
                if let CastType::Resolved(data_type) = &**to {
                    self.value(expr, data_type);
                }
            }
            (Expr::Quantified { left, array, .. }, [of_left, of_array]) => {
                if let Some(found) = of_left.as_ref().or(of_array.as_ref()) {
                    self.value(left, found.element());
                    self.value(array, &found.clone().array());
                }
            }
            (node, _) => {
                for (group, data_type) in operand_groups(node).into_iter().zip(types) {
                    let Some(data_type) = data_type else { continue };
                    group.into_iter().for_each(|operand| self.value(operand, data_type));
                }
            }
        }
    }

    /// Rewrites the literals that give the expression its value, if that is of the enum.
    fn value(&self, expr: &mut Expr, data_type: &DataType) {
        if data_type.enum_ref().is_none_or(|found| found.id != self.id) {
            return;
        }
        match (expr, data_type) {
            (Expr::String(text), DataType::Array(_)) => *text = self.array(text).unwrap_or_else(|| text.clone()),
            (Expr::String(text), _) if text == self.from => self.to.clone_into(text),
            (Expr::Array(items), DataType::Array(element)) => {
                for item in items {
                    self.value(item, if matches!(item, Expr::Array(_)) { data_type } else { element });
                }
            }
            _ => {}
        }
    }

    fn array(&self, text: &str) -> Option<String> {
        let Ok(Value::Array(array)) = Value::parse(&DataType::Text.array(), text) else { return None };
        let (old, new) = (Value::Text(self.from.to_owned()), Value::Text(self.to.to_owned()));
        let renamed = array.try_map(&DataType::Text, |label| Ok(if label == old { new.clone() } else { label }));
        Value::Array(Box::new(renamed.ok()?)).to_text()
    }
}

/// The sets of a node's operands that share a type.
pub(super) fn operand_groups(expr: &mut Expr) -> Vec<Vec<&mut Expr>> {
    match expr {
        Expr::Binary { left, right, .. } | Expr::Distinct { left, right, .. } => vec![vec![left, right]],
        Expr::Between { expr, low, high, .. } => vec![vec![expr, low, high]],
        Expr::In { expr, list, .. } => vec![[&mut **expr].into_iter().chain(list).collect()],
        Expr::Quantified { left, array, .. } => vec![vec![left], vec![array]],
        Expr::Array(items) => vec![items.iter_mut().collect()],
        Expr::Function { name, args, .. } => {
            if SAME_TYPE_FUNCTIONS.contains(&name.as_str()) {
                vec![args.iter_mut().collect()]
            } else {
                Vec::new()
            }
        }
        Expr::Case { operand, branches, otherwise } => {
            let (mut tests, mut results): (Vec<_>, Vec<_>) = branches.iter_mut().map(|(a, b)| (a, b)).unzip();
            tests.extend(operand.as_deref_mut());
            results.extend(otherwise.as_deref_mut());
            vec![tests, results]
        }
        _ => Vec::new(),
    }
}

/// The enum, or array of one, that some operand is.
fn type_of(group: &[&mut Expr], columns: Columns<'_>) -> Option<DataType> {
    group.iter().filter_map(|operand| operand.data_type(columns).ok()).find(|found| found.enum_ref().is_some())
}
