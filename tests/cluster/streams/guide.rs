//! Runs the commands of docs/stream-jobs.md.

use crate::harness::follow_guide;

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn the_guide_leads_from_an_empty_postgres_to_a_replaced_job() {
    let (postgres, history) = follow_guide(include_str!("../../../docs/stream-jobs.md"), 3);
    assert!(history.contains("ReplaceStreamJob"));
    assert_eq!(postgres.admin_sql("postgres", "SELECT count(*) FROM pg_replication_slots"), "0");
}
