//! The geometric types, checked and spelled as PostgreSQL prints them.

use super::{float, is_space, trim_space};
use crate::OpaqueType::{self, Box, Circle, Line, Lseg, Path, Point, Polygon};

pub(super) fn is_shape(opaque: OpaqueType) -> bool {
    matches!(opaque, Point | Line | Lseg | Box | Path | Polygon | Circle)
}

/// PostgreSQL takes most brackets as optional, so only their balance and the numbers between them are looked at.
pub(super) fn canonical(shape: OpaqueType, text: &str) -> Option<String> {
    let (opening, closing) = (['(', '[', '<', '{'], [')', ']', '>', '}']);
    if text.matches(opening).count() != text.matches(closing).count() {
        return None;
    }
    let fields = text.split(|c| c == ',' || opening.contains(&c) || closing.contains(&c));
    let fields = fields.filter(|field| !field.chars().all(is_space));
    let numbers = fields.map(|field| float::parse::<f64>(field).ok()).collect::<Option<Vec<_>>>()?;
    let list = |numbers: &[f64]| numbers.iter().map(|number| float::format(*number)).collect::<Vec<_>>().join(",");
    let points = |numbers: &[f64]| numbers.chunks(2).map(|xy| format!("({})", list(xy))).collect::<Vec<_>>().join(",");
    let is_list = !numbers.is_empty() && numbers.len().is_multiple_of(2);
    Some(match (shape, &numbers[..]) {
        (Point, [_, _]) => points(&numbers),
        (Line, &[a, b, _]) if a != 0.0 || b != 0.0 => format!("{{{}}}", list(&numbers)),
        (Line, &[x1, y1, x2, y2]) if (x1, y1) != (x2, y2) => format!("{{{}}}", list(&line_through([x1, y1], [x2, y2]))),
        (Lseg, [_, _, _, _]) => format!("[{}]", points(&numbers)),
        (Box, &[x1, y1, x2, y2]) => {
            let ((left, right), (bottom, top)) = (ordered(x1, x2), ordered(y1, y2));
            points(&[right, top, left, bottom])
        }
        (Path, _) if is_list && trim_space(text).starts_with('[') => format!("[{}]", points(&numbers)),
        (Path | Polygon, _) if is_list => format!("({})", points(&numbers)),
        (Circle, &[x, y, radius]) if radius >= 0.0 || radius.is_nan() => {
            format!("<{},{}>", points(&[x, y]), list(&[radius]))
        }
        _ => return None,
    })
}

/// NaN is the greatest, as in PostgreSQL.
fn ordered(a: f64, b: f64) -> (f64, f64) {
    if a < b || b.is_nan() { (a, b) } else { (b, a) }
}

/// A, B and C of `Ax + By + C = 0`.
fn line_through([x1, y1]: [f64; 2], [x2, y2]: [f64; 2]) -> [f64; 3] {
    /// PostgreSQL takes coordinates that are this close as equal.
    const EPSILON: f64 = 1e-6;
    if (x1 - x2).abs() <= EPSILON {
        return [-1.0, 0.0, x1];
    }
    let slope = if (y1 - y2).abs() <= EPSILON { 0.0 } else { (y1 - y2) / (x1 - x2) };
    [slope, -1.0, y1 - slope * x1 + 0.0]
}
