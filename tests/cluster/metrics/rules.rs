//! The alert rules and the manual, held against promtool and against what is really exported.

use std::collections::BTreeSet;
use std::process::Command;

use metasrv_testing::{PATIENCE, Postgres, promtool, until};

use super::{Page, await_value, scrape};
use crate::harness::{Cluster, Running};

const RULES: &str = include_str!("../../../deploy/prometheus/alerts.yml");
const MANUAL: &str = include_str!("../../../docs/monitoring.md");
const RUNBOOK: &str = include_str!("../../../docs/runbook.md");

#[track_caller]
fn run_promtool(words: &[&str], input: &str) {
    let mut command = Command::new(promtool());
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/prometheus")).args(words);
    Running::start(command, input.as_bytes()).finish().expect(0);
}

pub(super) fn assert_well_formed(page: &Page) {
    run_promtool(&["check", "metrics"], &page.text);
}

/// A histogram's series count as the histogram.
fn metrics_named(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names = words.filter(|word| word.starts_with("metasrv_"));
    names
        .map(|name| ["_bucket", "_sum", "_count"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name))
        .collect()
}

#[test]
#[ignore = "needs promtool: run scripts/test"]
fn promtool_accepts_the_rules_and_their_tests() {
    run_promtool(&["check", "rules", "--lint-fatal", "alerts.yml"], "");
    run_promtool(&["test", "rules", "alerts.test.yml"], "");
}

#[test]
fn every_alert_is_in_the_manual_and_leads_to_a_section_of_the_runbook() {
    let headings = RUNBOOK.lines().filter_map(|line| line.strip_prefix("## "));
    let anchors: Vec<_> = headings.map(|heading| heading.to_lowercase().replace(' ', "-")).collect();
    let alerts: Vec<_> = RULES.split("- alert: ").skip(1).collect();
    assert!(alerts.len() >= 10);
    for alert in alerts {
        let name = alert.lines().next().unwrap();
        let anchor = alert.lines().find_map(|line| line.trim().strip_prefix("runbook: docs/runbook.md#"));
        assert!(anchors.iter().any(|known| Some(known.as_str()) == anchor), "{name} leads to {anchor:?}");
        assert!(MANUAL.contains(&format!("| `{name}` |")), "{name}");
    }
}

#[test]
#[ignore = "needs PostgreSQL and promtool: run scripts/test"]
fn a_cluster_with_a_job_exports_all_that_the_rules_and_the_manual_name() {
    let postgres = Postgres::start();
    let database = postgres.create_database();
    let source =
        "CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1), (2)";
    postgres.sql(&database, source);
    let mut cluster = Cluster::builder().nodes(1).start();
    cluster.cli().sql(&format!(
        r#"CREATE SOURCE s WITH (connector = 'postgres', url = '{}'); CREATE TABLE "a""b\" (*) FROM s TABLE 'public.t'"#,
        postgres.url(&database)
    ));
    let (server, node) = (&cluster.servers[0], &cluster.nodes[0]);
    let pages = [await_value(server, r#"jobs{state="running"}"#, 1.), scrape(node)];
    assert!(pages[1].get(r#"datanode_rows_written_total{node="1",by="job"}"#) >= 2.);
    pages.iter().for_each(assert_well_formed);

    let exported: BTreeSet<_> = pages.iter().flat_map(|page| metrics_named(&page.text)).collect();
    assert_eq!(exported, metrics_named(MANUAL));
    assert_eq!(metrics_named(RULES).difference(&exported).collect::<Vec<_>>(), [] as [&&str; 0]);
    for selector in RULES.split("metasrv_").filter_map(|rest| rest.split_once(')')).map(|(selector, _)| selector) {
        if selector.contains("{state=\"") {
            pages[0].get(selector);
        }
    }

    let lag = r#"job_lag_bytes{name="default.public.\"a\"\"b\\\""}"#;
    await_value(server, lag, 0.);
    cluster.node(1).kill();
    let server = &cluster.servers[0];
    until(PATIENCE, || scrape(server).get(r#"jobs{state="stopped"}"#) == 1.);
    assert!(!scrape(server).samples.contains_key(lag));
}
