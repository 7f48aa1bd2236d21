//! The rules, in the order in which they are tested. `docs/datanodes.md` lists them under the same names.

mod actions;
mod admission;
mod basics;
mod steps;

use futures::future::LocalBoxFuture;

use crate::Result;
use crate::probe::Probe;

pub struct Rule {
    pub name: &'static str,
    /// What a datanode must do, in a line.
    pub summary: &'static str,
    check: for<'a> fn(&'a Probe<'a>) -> LocalBoxFuture<'a, Result>,
}

impl Rule {
    pub(crate) async fn check(&self, probe: &Probe<'_>) -> Result {
        (self.check)(probe).await
    }
}

macro_rules! rule {
    ($name:literal, $check:path, $summary:literal) => {
        Rule { name: $name, summary: $summary, check: |probe| Box::pin($check(probe)) }
    };
}

pub const RULES: &[Rule] = &[
    rule!("identify", basics::identify, "Identify gives the node's ids and its floor"),
    rule!("create", basics::create, "a create makes an empty region with the schema that was sent"),
    rule!("results", basics::results, "each call and each region gets one result of its own"),
    rule!("inspect", basics::inspect, "Inspect reports the regions that are asked for, and no tombstone"),
    rule!("rows", basics::rows, "PutRows replaces by primary key or appends, and ScanRows gives the rows back"),
    rule!("bad-row", basics::bad_row, "a row that does not fit is named, and none of its request is written"),
    rule!("stale-route", basics::stale_route, "rows of an unknown region or another version are refused"),
    rule!("wrong-node", admission::wrong_node, "a request for another node is refused"),
    rule!("wrong-cluster", admission::wrong_cluster, "a request from another cluster is refused"),
    rule!("stale-term", admission::stale_term, "a call from an earlier term is refused"),
    rule!("term-rises", admission::term_rises, "a call from a later term ends the present one, on every region"),
    rule!("floor", admission::floor, "a call below the node's floor is refused"),
    rule!("floor-rises", admission::floor_rises, "the floor follows the calls' floors, and never falls"),
    rule!("late-call", admission::late_call, "a call below its region's fence is refused"),
    rule!("fence-moves", admission::fence_moves, "a call that finds nothing to do still raises its region's fence"),
    rule!("tombstone", admission::tombstone, "a late create does not bring a dropped region back"),
    rule!("unknown-region", admission::unknown_region, "a drop or an undo of an unknown region leaves a tombstone"),
    rule!("race", admission::race, "of two calls that arrive together, the higher fence decides"),
    rule!("duplicate-create", actions::duplicate_create, "a repeated create succeeds, and keeps the rows"),
    rule!("duplicate-apply", actions::duplicate_apply, "a repeated apply succeeds, and changes nothing more"),
    rule!("drop", actions::drop_region, "a drop removes the region and its rows, and can be repeated"),
    rule!("prepare", actions::prepare, "a prepare checks the rows, and changes none"),
    rule!("prepared-writes", actions::prepared_writes, "a prepared region refuses rows that would fail the apply"),
    rule!("undo", actions::undo, "an undo takes back its own prepare, and nothing else"),
    rule!("apply", actions::apply, "an apply carries the rows to the new schema, by column id"),
    rule!("serial-fill", actions::serial_fill, "a serial fill counts the rows, holds writes off, and numbers the rows"),
    rule!("version", actions::version, "an action on another version or table fails, and changes nothing"),
    rule!("mend", actions::mend, "a mend makes a missing region, and keeps a sound one as it is"),
    rule!("slices", actions::slices, "a prepare in slices is repeated until no rows are left, and then applies"),
    rule!("steps", steps::in_order, "steps run in order, each on the rows that the one before it left"),
    rule!(
        "step-refusal",
        steps::refusal,
        "a key holds at its step even if a later one drops it, and a refusal changes nothing"
    ),
    rule!("step-writes", steps::writes, "a write to a prepared region comes before the steps, and goes through them"),
    rule!(
        "serial-values",
        steps::serial_values,
        "a second prepare checks a serial fill's real values, and a cycle wraps them"
    ),
];

pub(crate) const CLEAN_UP: Rule = rule!("clean-up", basics::clean_up, "the test's regions are dropped");
