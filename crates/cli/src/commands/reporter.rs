//! Tells standard error how a procedure is getting on while a command waits for it.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use metasrv_client::v1::{Procedure, Progress};
use tokio::time::Instant;

use super::Context;
use super::procedure_view as view;
use crate::limits::{PROGRESS_INTERVAL, QUIET_WAIT};
use crate::output::{note, one_line};

const ROWS_BAR: &str = "{bar:40} {human_pos} of {human_len} rows, {elapsed}{msg}";
const CHILDREN_BAR: &str = "{bar:40} {pos} of {len} {msg}s, {elapsed}";
const SPINNER: &str = "{spinner} {msg}, {elapsed}";

pub(super) struct Reporter<'a> {
    context: &'a Context,
    /// Draws only on a terminal, and only for a parent or for long work.
    bar: Option<ProgressBar>,
    last_trouble: Option<String>,
    /// Without a terminal there is no bar, so a line is printed for each further tenth of the rows.
    last_tenth: Option<usize>,
}

impl<'a> Reporter<'a> {
    pub(super) fn new(context: &'a Context) -> Self {
        Self { context, bar: None, last_trouble: None, last_tenth: None }
    }

    /// Keeps `procedure` up to date until it ends, or until it has come far `enough`.
    pub(super) async fn follow(
        &mut self,
        procedure: &mut Procedure,
        enough: fn(&Procedure) -> bool,
    ) -> metasrv_client::Result<()> {
        let (mut quiet_since, mut child) = (Instant::now(), None);
        while !procedure.state().is_final() && !enough(procedure) {
            self.draw(procedure, child.as_ref());
            let before = procedure.progress;
            *procedure = self.context.client.wait_for(&procedure.id, PROGRESS_INTERVAL).await?;
            if procedure.progress != before {
                (quiet_since, child) = (Instant::now(), None);
            } else if quiet_since.elapsed() >= QUIET_WAIT && !procedure.state().is_final() {
                quiet_since = Instant::now();
                child = self.live_child(procedure, child).await?;
                self.report(child.as_ref().unwrap_or(procedure));
            }
        }
        Ok(())
    }

    /// A search reads whole records, which may be large. So a child that works through rows is asked for directly.
    async fn live_child(
        &self,
        parent: &Procedure,
        last: Option<Procedure>,
    ) -> metasrv_client::Result<Option<Procedure>> {
        match last.filter(|child| child.step_progress.is_some()) {
            Some(child) => self.context.client.wait_for(&child.id, Duration::ZERO).await.map(Some),
            None => view::live_descendant(&self.context.client, parent).await,
        }
    }

    fn draw(&mut self, procedure: &Procedure, child: Option<&Procedure>) {
        let noun = view::child_noun(procedure);
        let (template, Progress { done, total }, message) =
            match (child.unwrap_or(procedure).step_progress, procedure.progress) {
                (Some(rows), None) => (ROWS_BAR, rows, String::new()),
                (Some(rows), Some(Progress { done, total })) => {
                    (ROWS_BAR, rows, format!(" ({noun} {} of {total})", done + 1))
                }
                (None, Some(children)) => (CHILDREN_BAR, children, noun.to_owned()),
                (None, None) if !procedure.activity.is_empty() => {
                    (SPINNER, Progress::default(), one_line(&procedure.activity))
                }
                (None, None) if self.bar.is_some() => (SPINNER, Progress::default(), one_line(&procedure.step)),
                (None, None) => return,
            };
        let bar = self.bar.get_or_insert_with(|| ProgressBar::new(total));
        bar.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()));
        bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        bar.set_message(message);
    }

    fn report(&mut self, procedure: &Procedure) {
        let trouble = view::trouble(procedure);
        // A change that gives way and tries again meets the same session, which is a little older each time.
        let gist = trouble.as_ref().map(|text| text.split(", began ").next().unwrap_or_default().to_owned());
        if let Some(text) = trouble.as_ref().filter(|_| gist != self.last_trouble) {
            let moves = view::next_moves(procedure, &self.context.program);
            let message = moves.iter().fold(text.clone(), |message, line| format!("{message}\n  {line}"));
            let print = || note(&message);
            self.bar.as_ref().map_or_else(print, |bar| bar.suspend(print));
        }
        if gist.is_some() || procedure.shards.is_empty() {
            self.last_trouble = gist;
        }
        if let Some(rows) = procedure.step_progress.filter(|_| self.bar.as_ref().is_none_or(ProgressBar::is_hidden)) {
            let tenth = view::percent(rows) / 10;
            if self.last_tenth.replace(tenth) != Some(tenth) {
                note(format_args!("procedure {}: {}", procedure.id, view::rows_done(rows)));
            }
        }
    }
}

impl Drop for Reporter<'_> {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
