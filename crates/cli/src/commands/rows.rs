//! `rows put` and `rows scan`.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use metasrv_client::v1::Name;
use metasrv_client::{RowOutcome, Rows};
use serde_json::json;

use super::{Context, reach};
use crate::error::{Error, Result};
use crate::input::{Lines, Source};
use crate::limits::{BATCH_BYTES, BATCH_ROWS, GRACE, MAX_LISTED_BAD_ROWS};
use crate::output::{count, join, note, one_line};
use crate::signals::stop_requests;

pub(super) async fn scan(context: &Context, table: &str) -> Result {
    let mut rows = context.read(context.client.rows(Name::from(&context.table_name(table)?))).await?;
    let mut scan = rows.scan();
    while !context.output.is_closed()
        && let Some(page) = context.read(scan.next()).await?
    {
        context.output.line(page.join("\n"))?;
    }
    Ok(())
}

/// Reads the file twice: nothing is written unless every row fits its columns.
pub(super) async fn put(context: &Context, table: &str, path: &Path) -> Result {
    let (name, source) = (context.table_name(table)?, Source::new(path));
    let mut rows = context.read(context.client.rows(Name::from(&name))).await?;
    let file = source.rereadable()?;
    let total = check(&rows, Batches::new(&source, &file)?).map_err(|error| error.and("No rows were written."))?;

    let mut outcomes = Outcomes::default();
    let result = write(context, &mut rows, Batches::new(&source, &file)?, &mut outcomes).await;
    let Err(error) = result else {
        let text = format!("wrote {} to {}", count(outcomes.written.rows, "row"), one_line(&name.to_string()));
        return context.output.item(&json!({ "table": name.to_string(), "written": outcomes.written.rows }), text);
    };
    if context.output.is_json() {
        context.output.json_lines([json!({
            "table": name.to_string(),
            "written": outcomes.written.rows,
            "written_lines": outcomes.written.ranges,
            "unknown_lines": outcomes.unknown.ranges,
        })])?;
    }
    let error = if outcomes.unknown.rows > 0 { Error::unfinished(error) } else { error };
    Err(error.and(outcomes.describe(total)))
}

/// Lists the bad rows, and returns how many rows there are.
fn check(rows: &Rows, mut batches: Batches) -> Result<usize> {
    let (mut total, mut bad_rows, mut listed) = (0, 0, Vec::new());
    while let Some(batch) = batches.next()? {
        if total == 0 && batch.rows[0].trim_start().starts_with('[') {
            let cause = "this is a JSON array; write one object on each line, as `jq -c '.[]'` does";
            return Err(Error::failed(batches.locate(batch.lines[0], cause)));
        }
        let bad = rows.check(&batch.rows);
        total += batch.rows.len();
        bad_rows += bad.len();
        let room = MAX_LISTED_BAD_ROWS - listed.len();
        listed.extend(bad.iter().take(room).map(|bad| batches.locate(batch.lines[bad.index], bad)));
    }
    match listed.as_slice() {
        [] => Ok(total),
        [only] => Err(Error::failed(only)),
        _ => {
            listed.iter().for_each(note);
            let cut = if bad_rows > listed.len() {
                format!("; the first {} are listed", listed.len())
            } else {
                String::new()
            };
            Err(Error::failed(format!("{bad_rows} of {total} rows do not fit the table{cut}")))
        }
    }
}

/// `--timeout` bounds each batch, as it does each page of a scan.
async fn write(context: &Context, rows: &mut Rows, mut batches: Batches<'_>, outcomes: &mut Outcomes) -> Result {
    let stop = stop_requests()?;
    while let Some(batch) = batches.next()? {
        let giving_up = async {
            // The grace lets the client's own time-out, which can say more, come first.
            let reason = tokio::select! {
                () = stop.cancelled() => "interrupted",
                () = reach(context.deadline().map(|deadline| deadline + GRACE)) => "--timeout has passed",
            };
            tokio::time::sleep(GRACE).await;
            reason.to_owned()
        };
        if let Err(failure) = rows.put_until(&batch.rows, giving_up).await {
            outcomes.record(&batch.lines, failure.outcomes);
            return Err(Error::failed(match &failure.bad_row {
                Some(bad) => batches.locate(batch.lines[bad.index], bad),
                None => failure.error.to_string(),
            }));
        }
        outcomes.record(&batch.lines, std::iter::repeat(RowOutcome::Written));
        if stop.is_cancelled() && batches.next()?.is_some() {
            return Err(Error::failed("interrupted"));
        }
    }
    Ok(())
}

#[derive(Default)]
struct Batch {
    lines: Vec<usize>,
    rows: Vec<String>,
}

struct Batches<'a> {
    source: &'a Source,
    lines: Lines,
}

impl<'a> Batches<'a> {
    fn new(source: &'a Source, mut file: &File) -> Result<Self> {
        let lines = file.rewind().and_then(|()| Lines::new(file.try_clone()?));
        Ok(Self { source, lines: lines.map_err(|error| source.unreadable(error))? })
    }

    fn next(&mut self) -> Result<Option<Batch>> {
        let (mut batch, mut bytes) = (Batch::default(), 0);
        while batch.rows.len() < BATCH_ROWS
            && bytes < BATCH_BYTES
            && let Some((line, row)) = self.lines.next().map_err(|error| self.source.unreadable(error))?
        {
            bytes += row.len();
            batch.lines.push(line);
            batch.rows.push(row);
        }
        Ok(Some(batch).filter(|batch| !batch.rows.is_empty()))
    }

    fn locate(&self, line: usize, cause: impl std::fmt::Display) -> String {
        one_line(&format!("{}: line {line}: {cause}", self.source.name()))
    }
}

/// What became of the rows so far, by line.
#[derive(Default)]
struct Outcomes {
    written: LineSet,
    unknown: LineSet,
    previous: Option<RowOutcome>,
}

/// Rows as ranges of lines. A range may span blank lines, so a file written whole is one range.
#[derive(Default)]
struct LineSet {
    ranges: Vec<(usize, usize)>,
    rows: usize,
}

impl Outcomes {
    fn record(&mut self, lines: &[usize], outcomes: impl IntoIterator<Item = RowOutcome>) {
        for (&line, outcome) in lines.iter().zip(outcomes) {
            let continues = self.previous.replace(outcome) == Some(outcome);
            let set = match outcome {
                RowOutcome::NotWritten => continue,
                RowOutcome::Written => &mut self.written,
                _ => &mut self.unknown,
            };
            set.rows += 1;
            match set.ranges.last_mut() {
                Some((_, end)) if continues => *end = line,
                _ => set.ranges.push((line, line)),
            }
        }
    }

    fn describe(&self, total: usize) -> String {
        if self.written.rows + self.unknown.rows == 0 {
            return "No rows were written.".to_owned();
        }
        let rest = total.saturating_sub(self.written.rows + self.unknown.rows);
        let parts = [
            self.written.describe("Written"),
            self.unknown.describe("Sent without an answer, so perhaps written"),
            (rest > 0).then(|| format!("Not written: the other {}", count(rest, "row"))),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join("\n")
    }
}

impl LineSet {
    fn describe(&self, label: &str) -> Option<String> {
        let ranges = self
            .ranges
            .iter()
            .map(|&(start, end)| if start == end { start.to_string() } else { format!("{start}-{end}") });
        let lines = if self.rows == 1 { "line" } else { "lines" };
        (self.rows > 0).then(|| format!("{label}: {}, on {lines} {}", count(self.rows, "row"), join(ranges)))
    }
}

#[cfg(test)]
mod tests {
    use metasrv_client::RowOutcome::{NotWritten, Unknown, Written};

    use super::Outcomes;

    #[test]
    fn every_row_is_accounted_for_by_line() {
        let mut outcomes = Outcomes::default();
        outcomes.record(&[1, 3], [Written, Written]);
        outcomes.record(&[4, 5, 6, 7], [Written, NotWritten, Written, Unknown]);
        assert_eq!(
            outcomes.describe(9),
            "Written: 4 rows, on lines 1-4, 6\n\
             Sent without an answer, so perhaps written: 1 row, on line 7\n\
             Not written: the other 4 rows"
        );
    }
}
