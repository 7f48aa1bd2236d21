//! What a site holds: its shards' records, and their schemas.

use std::collections::BTreeMap;

use metasrv_catalog::fleet::{Depth, SchemaObject, ShardReport, SiteReport, Survey};
use metasrv_types::quote_literal as literal;
use sha2::{Digest, Sha256};

use super::Site;
use super::link::{Link, Links, Result};
use super::record::{self, array};

const OBJECTS: &str = include_str!("objects.sql");

/// Definitions must print alike on every shard. The plan is made once, and goes by the catalogs' indexes, so that a
/// schema takes no longer for having a thousand neighbours.
const READING: &str = "
    BEGIN READ ONLY; SET LOCAL lock_timeout = '2s'; SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL jit = off;
    SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
    SET LOCAL DateStyle = 'ISO, MDY'; SET LOCAL IntervalStyle = postgres; SET LOCAL TimeZone = 'UTC';
    SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex; SET LOCAL quote_all_identifiers = off";

/// A physical copy has the same system identifier and oids, but was started at another time.
const IDENTITY: &str = "
    SELECT concat_ws(' ', system_identifier, extract(epoch FROM pg_postmaster_start_time()), d.oid)
      FROM pg_control_system(), pg_database d WHERE datname = current_database()";

/// The catalogs that hold a schema. Each with the indexed column that tells users' objects from built-in ones, and the
/// catalog whose row of that oid names the schema.
const CATALOGS: [(&str, &str, Owner); 15] = [
    ("pg_class", "oid", Owner::Own("relnamespace")),
    ("pg_proc", "oid", Owner::Own("pronamespace")),
    ("pg_type", "oid", Owner::Own("typnamespace")),
    ("pg_constraint", "oid", Owner::Own("connamespace")),
    ("pg_extension", "oid", Owner::Own("extnamespace")),
    ("pg_default_acl", "oid", Owner::Own("defaclnamespace")),
    ("pg_enum", "enumtypid", Owner::In("pg_type", "typnamespace")),
    ("pg_attribute", "attrelid", RELATION),
    ("pg_attrdef", "adrelid", RELATION),
    ("pg_index", "indexrelid", RELATION),
    ("pg_trigger", "tgrelid", RELATION),
    ("pg_rewrite", "ev_class", RELATION),
    ("pg_policy", "polrelid", RELATION),
    ("pg_sequence", "seqrelid", RELATION),
    ("pg_description", "objoid", RELATION),
];
const RELATION: Owner = Owner::In("pg_class", "relnamespace");
const FIRST_USER_OID: u32 = 16_384;

enum Owner {
    Own(&'static str),
    In(&'static str, &'static str),
}

pub(super) async fn run(links: &Links, site: &Site, survey: &Survey) -> Result<SiteReport> {
    let link = links.take(site).await?;
    let schemas: Vec<_> = survey.shards.iter().map(|(schema, _)| schema.clone()).collect();
    let stamped = survey.shards.iter().filter(|(_, depth)| *depth != Depth::Record).map(|(schema, _)| schema);
    let (records, prepared, room, mut stamps) = tokio::try_join!(
        record::read(&link, Some(&schemas[..]).filter(|_| !survey.in_full)),
        record::prepared(&link, &site.fleet),
        link.text("SHOW max_prepared_transactions"),
        stamps(&link, stamped.collect()),
    )?;
    let (records, prepared) = (BTreeMap::from_iter(records), Vec::from_iter(prepared.into_iter().map(|[_, it]| it)));
    let mut report = SiteReport { can_prepare: room.is_some_and(|room| room != "0"), prepared, ..Default::default() };
    for (schema, depth) in &survey.shards {
        let stamp = (*depth != Depth::Record).then(|| stamps.remove(schema).unwrap_or_default());
        let mut shard = ShardReport { record: records.get(schema).cloned(), stamp, ..ShardReport::default() };
        let is_wanted = match depth {
            Depth::Record | Depth::Stamp => false,
            Depth::Digest { unless } => *unless != shard.stamp,
            Depth::Objects => true,
        };
        if is_wanted && report.prepared.is_empty() {
            let objects = objects(&link, schema).await?;
            shard.digest = Some(digest(&objects));
            shard.objects = (*depth == Depth::Objects).then_some(objects);
        }
        report.shards.push(shard);
    }
    if survey.in_full {
        report.identity = link.text(IDENTITY).await?.unwrap_or_default();
        report.records = records.into_iter().collect();
    }
    if let Some(from) = survey.entries_from {
        let fleet = literal(&site.fleet);
        let sql =
            format!("SELECT entry FROM metasrv.changes WHERE fleet = {fleet} AND position >= {from} ORDER BY position");
        report.entries = record::rows(&link, &sql).await?.into_iter().map(|[entry]| entry).collect();
    }
    links.put_back(site, link);
    Ok(report)
}

/// DDL writes or deletes some row of the catalogs, so a count of their rows with a sum of the transactions that wrote
/// them changes with it. This takes no lock on any table.
async fn stamps(link: &Link, schemas: Vec<&String>) -> Result<BTreeMap<String, String>> {
    const STAMP: &str = "count(*) || ' ' || sum(xmin::text::bigint)";
    const MEMBERS: &str = "FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass";
    match schemas[..] {
        [] => Ok(BTreeMap::new()),
        [whole] if whole.is_empty() => {
            let prepare = || async {
                let rows =
                    CATALOGS.map(|(name, key, _)| format!("SELECT xmin FROM {name} WHERE {key} >= {FIRST_USER_OID}"));
                let rest = format!("SELECT xmin FROM pg_namespace UNION ALL SELECT xmin {MEMBERS}");
                link.prepare(&format!("SELECT {STAMP} FROM ({} UNION ALL {rest}) r", rows.join(" UNION ALL "))).await
            };
            let row = link.query_one(link.stamp.get_or_try_init(prepare).await?, &[]).await?;
            Ok([(String::new(), row.try_get(0)?)].into())
        }
        _ => {
            let find =
                format!("SELECT oid, nspname FROM pg_namespace WHERE nspname = ANY ({}::name[])", array(schemas));
            let mut names: BTreeMap<_, _> =
                link.table(&find).await?.into_iter().map(|[oid, name]| (oid, name)).collect();
            let wanted = format!("ANY ('{{{}}}'::oid[])", names.keys().cloned().collect::<Vec<_>>().join(","));
            let rows = CATALOGS.map(|(name, key, owner)| match owner {
                Owner::Own(schema) => format!("SELECT {schema}, xmin FROM {name} WHERE {schema} = {wanted}"),
                Owner::In(catalog, schema) => format!(
                    "SELECT o.{schema}, r.xmin FROM {name} r JOIN {catalog} o ON o.oid = r.{key} WHERE o.{schema} = {wanted}"
                ),
            });
            let sql = format!(
                "SET LOCAL jit = off; SELECT schema, {STAMP}
                   FROM ({} UNION ALL SELECT refobjid, xmin {MEMBERS} AND refobjid = {wanted}) r (schema) GROUP BY schema",
                rows.join(" UNION ALL ")
            );
            let stamps = link.table(&sql).await?.into_iter();
            Ok(stamps.filter_map(|[oid, stamp]| Some((names.remove(&oid)?, stamp))).collect())
        }
    }
}

async fn objects(link: &Link, schema: &str) -> Result<Vec<SchemaObject>> {
    link.batch_execute(READING).await?;
    let rows = link.query(link.objects.get_or_try_init(|| link.prepare(OBJECTS)).await?, &[&schema]).await?;
    link.batch_execute("COMMIT").await?;
    let mut objects = Vec::new();
    for row in rows {
        let (name, parent, definition): (Option<_>, _, Option<_>) = (row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
        // An object that is dropped meanwhile has no definition.
        if let (Some(name), Some(definition)) = (name, definition) {
            objects.push(SchemaObject { name, parent, definition, rank: row.try_get(0)? });
        }
    }
    objects.sort_unstable_by(|one, other| (&one.name, &one.definition).cmp(&(&other.name, &other.definition)));
    Ok(objects)
}

fn digest(objects: &[SchemaObject]) -> String {
    let mut hash = Sha256::new();
    for text in objects.iter().flat_map(|object| [&object.name, &object.definition]) {
        hash.update(text);
        hash.update([0]);
    }
    hash.finalize().iter().take(16).map(|byte| format!("{byte:02x}")).collect()
}
