//! Objects that others have built on a region's table, such as views, foreign keys and triggers.
//!
//! Before a commit, one that is in the way refuses the change. PostgreSQL offers no way to keep another from being made
//! after that, when the change can no longer be refused. Such a latecomer is dropped, unless rows would go with it. Its
//! definition is logged, and kept in the table `displaced`, where it counts as drift until the region is repaired.

use metasrv_catalog::region::RegionSchema;
use metasrv_types::quote_literal;

use super::guard;
use super::objects::{Table, objects};
use super::pool::{Session, array};
use super::site::{Relation, Site};
use crate::fault::{Fault, Result};
use crate::limits::{POSTGRES_DEPENDENTS_NAMED, POSTGRES_LATECOMERS};

/// What a DROP does about the objects that depend on its target.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Behavior {
    Restrict,
    Cascade,
}

impl Behavior {
    /// Ends a DROP.
    pub fn sql(self) -> &'static str {
        if self == Self::Cascade { " CASCADE" } else { "" }
    }
}

pub(super) async fn create_table(session: &Session, namespace: &str) -> Result<()> {
    let sql =
        format!("CREATE TABLE IF NOT EXISTS {namespace}.displaced (region numeric, object text, definition text)");
    session.rows(&sql).await.map(drop)
}

/// A query for the objects that depend on the table, on its row type, or on the `other_types` that a condition picks
/// from `pg_type`. What is staged is left out. A part stands for its whole, as a view's rule does for the view.
fn select_direct(site: &Site, other_types: &str) -> String {
    format!(
        "SELECT * FROM (
             SELECT coalesce(whole.refclassid, d.classid), coalesce(whole.refobjid, d.objid),
                    coalesce(whole.refobjsubid, d.objsubid), d.deptype, abs(age(d.xmin)::bigint)
               FROM (SELECT 'pg_class'::regclass::oid, {table}::oid
                     UNION ALL
                     SELECT 'pg_type'::regclass, unnest(ARRAY[oid, typarray]) FROM pg_type
                      WHERE typnamespace = '{namespace}'::regnamespace AND (typname = '{bare}' OR {other_types})
                    ) referents (refclassid, refobjid)
               JOIN pg_depend d USING (refclassid, refobjid)
               LEFT JOIN pg_depend whole ON (whole.classid, whole.objid, whole.deptype) = (d.classid, d.objid, 'i')
              WHERE d.deptype <> 'i'
         ) direct (classid, objid, objsubid, deptype, age)
          WHERE (classid, objid) <> ('pg_class'::regclass, {table})
            AND pg_describe_object(classid, objid, objsubid) !~ '{staged}'",
        table = site.oid(),
        namespace = site.namespace,
        bare = site.bare(Relation::Rows),
        staged = site.staged(""),
    )
}

/// The same for the table and its row type, without the schema's own constraints and indexes.
fn select_foreign(site: &Site, schema: Option<&RegionSchema>) -> String {
    let own = schema.into_iter().flat_map(|schema| objects(schema).map(move |it| Table::rows(site, schema).name(it)));
    format!(
        "{} AND (classid, objid) NOT IN (
             SELECT tableoid, oid FROM pg_constraint WHERE conrelid = {oid} AND (contype = 'n' OR conname = ANY ({own}))
             UNION ALL
             SELECT c.tableoid, oid FROM pg_index JOIN pg_class c ON oid = indexrelid
              WHERE indrelid = {oid} AND relname = ANY ({own})
             UNION ALL
             SELECT tableoid, oid FROM pg_trigger WHERE tgrelid = {oid} AND tgname = '{}')",
        select_direct(site, "false"),
        guard::TRIGGER,
        oid = site.oid(),
        own = array(own),
    )
}

async fn names(site: &Site<'_>, query: &str) -> Result<Vec<String>> {
    let names = site.session.table(&format!("{query} ORDER BY 1 LIMIT {POSTGRES_DEPENDENTS_NAMED}")).await?;
    Ok(names.into_iter().map(|[name]| name).collect())
}

/// The first few objects that would refuse a drop of the table and its enums. The table's own indexes, triggers and the
/// like would not, since they go with it.
pub(super) async fn of_drop(site: &Site<'_>) -> Result<Vec<String>> {
    let query = format!(
        "SELECT DISTINCT pg_describe_object(classid, objid, 0) FROM ({}) direct
          WHERE deptype = 'n' AND NOT EXISTS (
              SELECT FROM pg_depend own
               WHERE (own.classid, own.objid, own.refclassid, own.refobjid, own.deptype)
                   = (direct.classid, direct.objid, 'pg_class'::regclass, {}, 'a'))",
        select_direct(site, &format!("typname ~ '^e{}_[0-9]+$'", site.region)),
        site.oid()
    );
    names(site, &query).await
}

/// Refuses to replace a table if that would break or lose something that `behavior` does not drop.
pub(super) async fn require_replaceable(live: Table<'_>, behavior: Behavior) -> Result<()> {
    let (site, oid, restricts) = (live.site, live.site.oid(), behavior == Behavior::Restrict);
    let query = format!(
        "SELECT pg_describe_object(classid, objid, objsubid) FROM ({}) direct WHERE {restricts}
         UNION
         SELECT 'publication ' || pubname FROM pg_publication_tables
          WHERE schemaname = '{}' AND tablename = '{}' AND {restricts}
         UNION
         SELECT 'its parent table ' || inhparent::regclass FROM pg_inherits WHERE inhrelid = {oid}
         UNION
         SELECT 'the security label of ' || provider FROM pg_seclabel
          WHERE objoid = {oid} AND classoid = 'pg_class'::regclass",
        select_foreign(site, Some(live.schema)),
        site.namespace,
        site.bare(Relation::Rows),
    );
    let names = names(site, &query).await?;
    if names.is_empty() {
        return Ok(());
    }
    Err(Fault::failed(format!(
        "the change replaces table {}, which would break or lose {}. Drop that in PostgreSQL, and create it again \
         after the change",
        site.table(),
        names.join(", ")
    )))
}

/// Does `work` that is already committed, and drops the latecomers that are in its way. If that does not help, the
/// caller must roll back, which brings them back.
pub(super) async fn despite_latecomers<T, F: Future<Output = Result<T>>>(
    site: &Site<'_>,
    schema: Option<&RegionSchema>,
    work: impl Fn(Behavior) -> F,
) -> Result<T> {
    site.run("SAVEPOINT unhindered").await?;
    let refusal = match work(Behavior::Restrict).await {
        Err(fault) if !fault.is_transient() => fault,
        ended => return ended,
    };
    site.run(&format!("ROLLBACK TO unhindered; {}", site.lock("ACCESS EXCLUSIVE"))).await?;
    let foreign = select_foreign(site, schema);
    let at_stake = site.session.table(&select_at_stake(&foreign)).await?;
    // A retype or a TRUNCATE has no CASCADE that would do. The newest go first, so that the older ones, which did not
    // hinder the rehearsal, are never reached.
    for _ in 0..POSTGRES_LATECOMERS {
        site.run("SAVEPOINT forced").await?;
        match work(Behavior::Cascade).await {
            Ok(done) => return record_losses(site, at_stake).await.map(|()| done),
            Err(fault) if fault.is_transient() => return Err(fault),
            Err(_) => site.run("ROLLBACK TO forced").await?,
        }
        let Some(drop) = site.session.text(&select_drop_of_newest(&foreign)).await? else { break };
        match site.run(&drop).await {
            Ok(()) => {}
            Err(fault) if fault.is_transient() => return Err(fault),
            Err(_) => break,
        }
    }
    Err(refusal)
}

/// A query for all that could go with the `foreign` objects: the address, name and definition of each, and whether it
/// holds rows.
fn select_at_stake(foreign: &str) -> String {
    format!(
        "WITH RECURSIVE reached (classid, objid, objsubid) AS (
             SELECT classid, objid, objsubid FROM ({foreign}) direct
             UNION
             SELECT next.* FROM reached r, LATERAL (
                 SELECT classid, objid, objsubid FROM pg_depend WHERE (refclassid, refobjid) = (r.classid, r.objid)
                 UNION ALL
                 SELECT refclassid, refobjid, refobjsubid FROM pg_depend
                  WHERE (classid, objid, deptype) = (r.classid, r.objid, 'i')) next)
         SELECT concat_ws(', ', classid, objid, objsubid), pg_describe_object(classid, objid, objsubid),
                CASE classid
                    WHEN 'pg_class'::regclass THEN coalesce(pg_get_viewdef(objid), pg_get_indexdef(objid))
                    WHEN 'pg_constraint'::regclass THEN pg_get_constraintdef(objid)
                    WHEN 'pg_trigger'::regclass THEN pg_get_triggerdef(objid)
                    WHEN 'pg_rewrite'::regclass THEN pg_get_ruledef(objid)
                    WHEN 'pg_statistic_ext'::regclass THEN pg_get_statisticsobjdef(objid)
                    WHEN 'pg_proc'::regclass
                    THEN (SELECT pg_get_functiondef(oid) FROM pg_proc WHERE oid = objid AND prokind <> 'a')
                    WHEN 'pg_policy'::regclass
                    THEN (SELECT concat('USING ' || pg_get_expr(polqual, polrelid),
                                        ' WITH CHECK ' || pg_get_expr(polwithcheck, polrelid))
                            FROM pg_policy WHERE oid = objid)
                END,
                EXISTS (SELECT FROM pg_class
                         WHERE (tableoid, oid) = (classid, objid) AND relkind IN ('r', 'p', 'c'))
           FROM reached r
          WHERE NOT EXISTS (SELECT FROM pg_depend
                             WHERE (classid, objid, objsubid, deptype) = (r.classid, r.objid, r.objsubid, 'i'))"
    )
}

fn select_drop_of_newest(foreign: &str) -> String {
    format!(
        "SELECT coalesce(
                    (SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname) FROM pg_constraint
                      WHERE (tableoid, oid) = (classid, objid)),
                    format('DROP %s %s', type, identity)) || ' CASCADE'
           FROM ({foreign}) direct, pg_identify_object(classid, objid, 0)
          WHERE type IN ('table constraint', 'view', 'materialized view', 'index', 'trigger', 'policy', 'rule', 'function')
          ORDER BY age, objid DESC LIMIT 1"
    )
}

async fn record_losses(site: &Site<'_>, at_stake: Vec<[String; 4]>) -> Result<()> {
    let mut lost = Vec::new();
    for [address, name, definition, holds_rows] in at_stake {
        // A dropped column stays in the catalog, under a name of this form.
        let found = site.session.text(&format!("SELECT pg_describe_object({address})")).await?;
        if found.is_some_and(|name| !name.contains(".pg.dropped.")) {
            continue;
        }
        if holds_rows == "t" {
            let table = site.table();
            return Err(Fault::failed(format!(
                "{name} depends on table {table}, and may hold data. Drop or detach it"
            )));
        }
        lost.push((name, definition.split_whitespace().collect::<Vec<_>>().join(" "), definition));
    }
    for (name, in_one_line, definition) in lost {
        tracing::warn!(region = site.region.0, "dropping {name}, which is in the way of a commit: {in_one_line}");
        let (Site { namespace, region, .. }, name) = (site, quote_literal(&name));
        site.run(&format!(
            "INSERT INTO {namespace}.displaced VALUES ({region}, {name}, {})",
            quote_literal(&definition)
        ))
        .await?;
    }
    Ok(())
}

/// A line of drift for each latecomer that was dropped.
pub(super) async fn displaced(site: &Site<'_>) -> Result<Vec<String>> {
    let query = format!(
        "SELECT format('%s was made during a change, which dropped it. Its definition is in {0}.displaced', object)
           FROM {0}.displaced WHERE region = {1}",
        site.namespace, site.region
    );
    names(site, &query).await
}

pub(super) fn forget_displaced(site: &Site) -> String {
    format!("DELETE FROM {}.displaced WHERE region = {}", site.namespace, site.region)
}
