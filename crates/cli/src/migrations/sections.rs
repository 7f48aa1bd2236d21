//! The markers within a file. A down section that went unnoticed would run, so this knows those of more tools than
//! `migrate` promises, in any letter case.

use super::Sql;

enum Marker {
    Up {
        no_transaction: bool,
    },
    Down {
        no_transaction: bool,
    },
    NoTransaction,
    /// Ends a statement, which then needs no semicolon.
    StatementEnd,
    Substitution,
}

pub(super) struct Sections {
    pub up: Sql,
    pub down: Option<Sql>,
    /// It has a tool's own marker for its up section.
    pub is_marked: bool,
}

/// A comment line's words, in lower case.
fn words(line: &str) -> Option<String> {
    let comment = line.trim().trim_start_matches(['#', ' ']).strip_prefix("--")?.trim_matches(['-', ' ', '\t']);
    Some(comment.split_whitespace().collect::<Vec<_>>().join(" ").to_ascii_lowercase())
}

fn marker(words: &str) -> Option<Marker> {
    let no_transaction = words.ends_with(" notransaction") || words.contains(" transaction:false");
    let is = |names: &[&str]| {
        names.iter().any(|name| words.strip_prefix(name).is_some_and(|it| it.is_empty() || it.starts_with(' ')))
    };
    if is(&["+goose up", "+migrate up", "migrate:up", "!ups"]) {
        Some(Marker::Up { no_transaction })
    } else if is(&["+goose down", "+migrate down", "migrate:down", "!downs", "//@undo", "create above / drop below"]) {
        Some(Marker::Down { no_transaction })
    } else if is(&["+goose no transaction"]) {
        Some(Marker::NoTransaction)
    } else if is(&["+goose statementend", "+migrate statementend"]) {
        Some(Marker::StatementEnd)
    } else {
        is(&["+goose envsub on"]).then_some(Marker::Substitution)
    }
}

/// `is_plain` says that no tool's naming tells where the file's down section is.
pub(super) fn read(file: &str, text: &str, is_plain: bool) -> Result<Sections, String> {
    let lines: Vec<_> = text.lines().map(|line| (line, words(line))).collect();
    let is_heading = |words: &Option<String>, name: &str| {
        is_plain && words.as_ref().is_some_and(|it| it.trim_end_matches(':').trim_end_matches(" migration") == name)
    };
    let is_marked = lines.iter().any(|(_, words)| matches!(words.as_deref().and_then(marker), Some(Marker::Up { .. })));
    let has_headings = !is_marked && lines.iter().any(|(_, words)| is_heading(words, "up"));
    let first = lines.iter().find(|(line, _)| !line.trim().is_empty());
    let no_transaction = first.is_some_and(|(_, words)| words.as_deref() == Some("no-transaction"));
    let mut sides =
        [no_transaction, false].map(|no_transaction| Sql { file: file.into(), text: String::new(), no_transaction });
    let (mut side, mut counts, mut doubt, mut in_comment) = (Some(0).filter(|_| !is_marked), [0, 0], None, false);
    for (number, (line, words)) in (1..).zip(&lines) {
        let informal = match (is_heading(words, "up"), is_heading(words, "down")) {
            (true, _) if has_headings => Some(Marker::Up { no_transaction: false }),
            (_, true) if has_headings => Some(Marker::Down { no_transaction: false }),
            (_, is_down) => {
                doubt = doubt.or((is_down && !is_marked).then_some(number));
                None
            }
        };
        in_comment |= line.trim_start().starts_with("/*");
        let is_code = words.is_none() && !line.trim().is_empty() && !in_comment;
        in_comment &= !line.contains("*/");
        let mut kept = *line;
        match words.as_deref().and_then(marker).or(informal) {
            Some(section @ (Marker::Up { no_transaction } | Marker::Down { no_transaction })) => {
                let index = usize::from(matches!(section, Marker::Down { .. }));
                sides[index].no_transaction |= no_transaction;
                // dbmate runs each of several sections as a transaction.
                (side, kept) = (Some(index), if counts[index] > 0 { "; COMMIT;" } else { "" });
                counts[index] += 1;
            }
            Some(Marker::NoTransaction) => sides.iter_mut().for_each(|sql| sql.no_transaction = true),
            Some(Marker::StatementEnd) => kept = ";",
            Some(Marker::Substitution) => {
                return Err(format!("{file}:{number}: it takes values from the environment. Write them out in a copy"));
            }
            None if is_code && side.is_none() => {
                return Err(format!("{file}:{number}: a statement stands before the up marker"));
            }
            None => {
                if let Some(heading) = doubt.filter(|_| is_code) {
                    return Err(format!(
                        "{file}:{heading}: a down section may start here. Mark it with: -- migrate:down"
                    ));
                }
            }
        }
        for (index, sql) in sides.iter_mut().enumerate() {
            sql.text.extend([if side == Some(index) { kept } else { "" }, "\n"]);
        }
    }
    let [up, down] = sides.map(|sql| Sql { text: format!("{}\n", sql.text.trim_end()), ..sql });
    Ok(Sections { up, down: Some(down).filter(|_| counts[1] == 1), is_marked })
}
