//! `conformance`: tests a datanode, and prints a line for each rule.

use metasrv_conformance::{Failure, RULES, Rule, Suite};
use serde_json::json;

use crate::args::Global;
use crate::error::{Error, Result};
use crate::limits::DATANODE_PATIENCE;
use crate::output::{Output, count, join, note, one_line};
use crate::signals::stop_requests;

pub(crate) async fn run(address: &str, global: &Global, output: &Output) -> Result {
    let address = address.trim().trim_start_matches("http://").trim_end_matches('/');
    let suite = Suite::new(address, &global.credentials.connector()?, global.timeout.unwrap_or(DATANODE_PATIENCE))
        .ok_or_else(|| Error::usage("write the datanode's address as HOST:PORT, such as 127.0.0.1:3101"))?;
    if let Err(failure) = suite.reach().await {
        let advice = "Give the address at which a datanode, not a server, listens. To see them, run: metasrv node list";
        if matches!(failure, Failure::Broken { .. }) {
            print(output, &RULES[0], Some(&failure))?;
        }
        return Err(Error::failed(format!("cannot test {address}: {}", one_line(&failure.to_string()))).and(advice));
    }
    let checked = stop_requests()?.run_until_cancelled(check_all(&suite, address, output)).await;
    let checked = checked.unwrap_or_else(|| Err(Error::failed("the test was interrupted")));
    let Err(failure) = suite.clean_up().await else { return checked };
    let left = format!("regions of the test may be left, until it is run again: {}", one_line(&failure.to_string()));
    Err(checked.err().map_or_else(|| Error::failed(&left), |error| error.and(&left)))
}

async fn check_all(suite: &Suite, address: &str, output: &Output) -> Result {
    let (mut broken, mut skipped) = (Vec::new(), 0);
    for rule in RULES {
        let failure = suite.check(rule).await.err();
        print(output, rule, failure.as_ref())?;
        match failure {
            None => {}
            Some(Failure::Skipped { .. }) => skipped += 1,
            Some(Failure::Broken { .. }) => broken.push(rule.name),
            Some(Failure::Unanswered { .. }) => {
                let message = format!("the test of {address} stopped at rule {}. The rest were not tested", rule.name);
                return Err(Error::failed(message));
            }
        }
    }
    if !broken.is_empty() {
        let message = format!("{address} breaks {}: {}", count(broken.len(), "rule"), join(broken));
        return Err(Error::failed(message).and("docs/datanodes.md specifies each rule"));
    }
    note(format_args!("{address} keeps all {} that were tested", count(RULES.len() - skipped, "rule")));
    Ok(())
}

fn print(output: &Output, rule: &Rule, failure: Option<&Failure>) -> Result {
    let (result, label) = match failure {
        None => ("pass", "pass"),
        Some(Failure::Skipped { .. }) => ("skip", "skip"),
        Some(_) => ("fail", "FAIL"),
    };
    let detail = failure.map(ToString::to_string);
    let width = RULES.iter().map(|rule| rule.name.len()).max().unwrap_or_default();
    let line = format!("{label}  {:width$}  {}", rule.name, one_line(detail.as_deref().unwrap_or(rule.summary)));
    output.item(&json!({ "rule": rule.name, "result": result, "summary": rule.summary, "detail": detail }), line)
}
